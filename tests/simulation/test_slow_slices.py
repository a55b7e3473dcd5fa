"""Slices whose edges and fabric driver answer late, out of step or with refusals, while all else changes."""

import random
from contextlib import suppress

import msgspec
import pytest
from msgspec.structs import replace

from spanloom_gateway.core import commands
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.job import Phase
from spanloom_schemas.log.observations import HealthChanged, PartEnded, PartHeld, PartRefused, PartStarted
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.saved_state import SavedState
from spanloom_schemas.spec.region import KeyRange, Policy, Tenant
from tests.support.invariants import fingerprint
from tests.support.regions import ACTOR, rack, region
from tests.support.scripted import ScriptedCore
from tests.support.switches import switch

NODES = ["a0-0", "a0-1", "a1-0", "a1-1", "b0-0", "b0-1", "c0-0"]
SWITCHES = (switch(dict.fromkeys("abc", 2)), switch({"g0": 2, "g1": 2}, name="inner", cluster="a"))


def tenants(ceiling):
    return (Tenant("x", floor={"gpus": 24}), Tenant("y", floor={"gpus": 8}, ceiling={"gpus": ceiling}))


class SlowRegion(ScriptedCore):
    def __init__(self, seed):
        groups = [rack(2, block="g0"), rack(2, block="g1")]
        parts = {"switches": SWITCHES, "partition_keys": KeyRange(1, 3), "policy": Policy(min_run_s=30)}
        super().__init__(region(a=groups, b=[2], c=[1], tenants=tenants(32), **parts))
        self.rng = random.Random(seed)

    def answers(self):
        """All that the edges in reach and the driver owe."""
        for attempt in self.state.attempts.values():
            for cluster in attempt.clusters:
                if cluster in attempt.gone or cluster in self.state.silent:
                    continue
                if attempt.is_leaving:
                    yield PartEnded(cluster, attempt.id, "stopped")
                elif attempt.phase is Phase.HOLDING and cluster not in attempt.held:
                    yield PartHeld(cluster, attempt.id)
                elif attempt.phase is Phase.COMMITTED and cluster not in attempt.started:
                    yield PartStarted(cluster, attempt.id)

    def answer(self):
        rng, owed = self.rng, list(self.answers())
        for each in rng.sample(owed, min(len(owed), 3)):
            if isinstance(each, PartHeld) and rng.random() < 0.1:
                nodes = self.state.attempts[each.attempt].footprint.nodes[each.cluster].nodes
                named = rng.choice([(), (rng.choice(nodes).name,)])
                each = PartRefused(each.cluster, each.attempt, Reason("busy", ""), nodes=named)
            self.record(each)
        self.settle()

    def drive(self):
        self.do(commands.ReportFabric(self.state.fabric.version, self.rng.choice([None, None, None, "down"])))

    def arrive(self):
        rng, name, slices = self.rng, f"j{self.state.jobs.submissions}", self.state.slices.all()
        keys = {
            "tenant": rng.choice("xy"),
            "exclusive": rng.random() < 0.3,
            "preemptible": rng.random() < 0.8,
        }
        if len(slices) < 2:
            keys |= {"kind": "slice", "within": rng.choice([None, "region"]), "spine_gbps": 100}
            keys |= {"min_gpus": rng.choice([None, 2]), "lifetime_s": rng.choice([None, 150, 10**6])}
            self.submit(name, rng.randint(2, 36), **keys)
        elif rng.random() < 0.3:
            self.submit(name, rng.choice([2, 8, 16]), **keys)
        else:
            parent = rng.choice(slices).job
            self.submit(
                name, rng.randint(1, 8), slice=parent.id, tenant=parent.tenant, priority=rng.randrange(2)
            )

    def resize(self):
        if slices := self.state.slices.all():
            self.change(self.rng.choice(slices).job.id, gpus=self.rng.randint(1, 40))

    def disturb(self):
        rng, state = self.rng, self.state
        node, job = rng.choice(NODES), rng.choice([*state.jobs, "none"])
        rng.choice(
            [
                lambda: self.hear(HealthChanged(node[0], node, rng.choice(["down", "healthy", "healthy"]))),
                lambda: self.do(commands.Drain(ACTOR, node[0], rng.random() < 0.3, nodes=(node,))),
                lambda: self.do(commands.SetSilent(min(state.silent, default=node[0]), not state.silent)),
                lambda: self.do(commands.DeclareLost(ACTOR, node[0])),
                lambda: self.configure(tenants(rng.choice([8, 16, 32]))),
                lambda: self.change(job, suspended=rng.random() < 0.4),
                lambda: self.cancel(job),
                lambda: self.wait(rng.choice([1, 10, 50])),
                lambda: [why(state, each) for each in state.jobs],
                self.restart,
            ]
        )()

    def configure(self, tenants):
        self.do(commands.Configure(ACTOR, replace(self.state.config, tenants=tenants)))

    def restart(self):
        copy = restore(msgspec.json.decode(msgspec.json.encode(save(self.state)), type=SavedState))
        assert fingerprint(copy) == fingerprint(self.state)
        self.state, self.memory = copy, LeaderMemory()

    def answer_everything(self):
        for cluster in sorted(self.state.silent):
            self.do(commands.SetSilent(cluster, False))
        for _ in range(40):
            self.hear(*self.answers())
            self.do(commands.ReportFabric(self.state.fabric.version))


@pytest.mark.parametrize("seed", range(6))
def test_the_books_hold_and_no_change_hangs(seed):
    core = SlowRegion(seed)
    acts = [core.answer, core.drive, core.arrive, core.resize, core.disturb]
    for act in core.rng.choices(acts, [8, 3, 2, 1, 4], k=300):
        with suppress(commands.RefusedError):
            act()
    core.answer_everything()
    assert not core.state.attempts.claims
    assert not core.state.attempts.leaving
    for job in [job for job in core.state.jobs.by_age if not job.outcome]:
        core.cancel(job.id)
    core.answer_everything()
    assert core.state.attempts == core.state.fabric.circuits == core.state.fabric.partitions == {}
