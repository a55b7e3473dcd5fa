"""Edges that say anything, in any order, even between a decision and its record."""

import random
from contextlib import suppress

import msgspec
import pytest
from msgspec.structs import replace

from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.core.commands import (
    Cancel,
    Change,
    Configure,
    RefusedError,
    Schedule,
    SetSilent,
    Submit,
)
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.explain import plan, why
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_gateway.core.state.job import Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log import observations as seen
from spanloom_schemas.log.decisions import Decision
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import Inventory, SpineLink
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Tenant
from tests.support.invariants import check, fingerprint
from tests.support.random_regions import random_hall, random_health, random_job, random_region
from tests.support.regions import ACTOR, job
from tests.support.scripted import ScriptedCore

TEAMS = Tenant("lab", ceiling={"gpus": 64}, children=(Tenant("x", ceiling={"cpus": 100}), Tenant("y")))
TENANTS = (TEAMS, Tenant("guest"))


def news_of_a_part(rng, state, where):
    attempts = list(state.attempts.values())
    attempt = rng.choice(attempts) if attempts and rng.random() < 0.95 else None
    name = attempt.id if attempt else AttemptId(rng.choice(["nobody", *state.jobs]), 1, rng.randrange(3))
    cluster = rng.choice(attempt.clusters if attempt and rng.random() < 0.9 else [*where.hardware, "z"])
    if attempt and rng.random() < 0.6:  # often what a good edge would say, so that gangs get somewhere
        if attempt.is_leaving:
            return seen.PartEnded(cluster, name, "stopped")
        return (seen.PartStarted if attempt.run else seen.PartHeld)(cluster, name)
    nodes = rng.choice([(), ("a0-0", "nowhere")])
    outcome = rng.choice(["finished", "failed", "stopped", "lost"])
    return rng.choice(
        [
            seen.PartHeld(cluster, name),
            seen.PartStarted(cluster, name),
            seen.PartRefused(cluster, name, Reason("no", "no"), nodes, rng.random() < 0.2),
            seen.PartEnded(cluster, name, outcome, "", ((rng.randrange(-1, 99), 1),)),
            seen.CheckpointPolled(cluster, name),
            seen.CheckpointSaved(cluster, name, rng.choice([None, "/saved"]), 1, rng.random() < 0.5),
        ]
    )


def news_of_hardware(rng, where):
    cluster = rng.choice([*where.hardware, "z"])
    built = where.hardware.get(cluster, where.hardware["a"])
    inventory = rng.choice([built.inventory, random_hall(rng, cluster), Inventory(("rack",), {}, ())])
    links = tuple(SpineLink(peer, rng.choice([0, 100, 400])) for peer in rng.sample("abcdz", 3))
    return rng.choice(
        [
            random_health(rng, where),
            replace(random_health(rng, where), cluster=cluster),
            seen.InventoryReported(cluster, inventory),
            seen.InventoryReported(cluster, inventory, rng.randrange(3), rng.randint(1, 2)),
            seen.SpineReported(cluster, rng.choice([links, built.links])),
        ]
    )


def random_spec(rng, name, where):
    keys = {
        "tenant": rng.choice(["lab/x", "lab/y", "guest"]),
        "retries": rng.randrange(3),
        "time_limit_s": rng.choice([None, 40]),
        "checkpoint_grace_s": rng.choice([0, 60]),
    }
    if rng.random() < 0.5:
        return random_job(rng, name, where, **keys)
    return job(name, rng.choice([4, 8, 16, 32]), within="region", **keys)


def random_command(rng, state, where, name):
    live = [each.id for each in state.jobs.by_age if each.outcome is None]
    if len(live) < 8:
        return Submit(ACTOR, name, random_spec(rng, name, where), rng.choice([None] * 9 + ["key"]))
    return rng.choice(
        [
            Cancel(ACTOR, rng.choice(live)),
            Change(ACTOR, rng.choice(live), JobChange(suspended=rng.random() < 0.5)),
            Change(ACTOR, rng.choice(live), JobChange(priority=rng.randrange(3))),
            SetSilent(rng.choice(where.config.clusters), rng.random() < 0.3),
        ]
    )


def decide_one_record(rng, core, where, step):
    """As the gateway does: a round and some commands, all decided from the same state."""
    state = core.state
    due = {each.id for each in state.deadlines.due(core.now_s)}
    events = decide(state, Schedule(), core.now_s, core.memory)
    assert due <= {
        event.attempt.job if hasattr(event, "attempt") else getattr(event, "job", None) for event in events
    }
    for at in range(rng.randrange(3)):
        with suppress(RefusedError):
            events += decide(state, random_command(rng, state, where, f"j{step}-{at}"), core.now_s)
    return events


def reconfigure(rng, core, where):
    tenants = rng.choice([TENANTS, (TEAMS,), (replace(TEAMS, ceiling={"gpus": 16}), TENANTS[1])])
    with suppress(RefusedError):
        core.ask(Configure(ACTOR, replace(where.config, tenants=tenants)))


def read_everything(rng, state, where):
    for name in list(state.jobs)[-10:]:
        why(state, name)
    with suppress(RefusedError):
        plan(state, random_spec(rng, "plan", where), 0)
    return job_page(state, limit=1000), region_view(state), tenant_tree(state)


def play(seed, steps=120):
    rng = random.Random(seed)
    where = random_region(rng, tenants=TENANTS)
    core, projection, phases = ScriptedCore(where), Projection(), set()
    for step in range(steps):
        core.now_s += rng.choice([0, 0, 0, 1, 1, 20])
        before = fingerprint(core.state) if step % 8 == 0 else None
        decisions = decide_one_record(rng, core, where, step)
        if before:
            read_everything(rng, core.state, where)
            assert fingerprint(core.state) == before
        news = [
            news_of_hardware(rng, where) if rng.random() < 0.08 else news_of_a_part(rng, core.state, where)
            for _ in range(rng.randrange(4))
        ]
        core.record(*news, *decisions)
        projection.changes(core.state, len(core.events), core.now_s)
        phases |= {attempt.phase for attempt in core.state.attempts.values()}
        if step % 10 == 0:
            reconfigure(rng, core, where)
            core.settle()
    return core, phases


@pytest.mark.parametrize("batch", range(4))
def test_nothing_that_an_edge_says_breaks_the_books_or_the_replay(batch):
    phases = set()
    for seed in range(6 * batch, 6 * batch + 6):
        core, own = play(seed)
        phases |= own
        replayed = RegionState()
        for event in msgspec.json.decode(
            msgspec.json.encode(core.events), type=list[Decision | seen.Observation]
        ):
            evolve(replayed, event)
        check(replayed)
        assert fingerprint(replayed) == fingerprint(core.state)
        assert job_page(replayed, limit=1000) == job_page(core.state, limit=1000)
        # Its indexes are new and the other's have been through every search, which must not matter.
        assert decide(replayed, Schedule(), core.now_s + 5) == decide(core.state, Schedule(), core.now_s + 5)
    assert phases == set(Phase), "the generator no longer reaches every phase"
