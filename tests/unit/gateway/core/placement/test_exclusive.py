"""Jobs that ask for a kind of machine, or for nodes that hold no other tenant's work."""

import random
from collections import defaultdict

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.commands import Cancel, RefusedError
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.job import Phase
from spanloom_schemas.log.observations import HealthChanged, NodesRestricted, Restriction
from spanloom_schemas.spec.region import Tenant
from tests.support.invariants import fingerprint
from tests.support.regions import ACTOR, RecordedWorld, hall, rack, region
from tests.support.scripted import ScriptedCore

TENANTS = tuple(Tenant(name, classes=("batch", "critical")) for name in ("red", "blue"))


def node_of(run):
    (node,) = {worker.node for worker in run.workers}
    return node


def mixed():
    """Rack 0 is bare metal, and rack 1 the same hardware as virtual machines."""
    inventory = hall("a", 1, rack(2, "half"))
    virtual = replace(inventory.profiles["hgx"], machine="virtual")
    return region(a=replace(inventory, profiles=inventory.profiles | {"half": virtual}))


@pytest.mark.parametrize("gpus", [8, 0])
def test_a_job_gets_only_the_kind_of_machine_that_it_asks_for(gpus):
    world = RecordedWorld(mixed())
    keys = {"per_worker": {"cpus": 64}}
    assert node_of(world.place("vm", gpus, machine="virtual", **keys)).startswith("a1")
    assert node_of(world.place("metal", gpus, machine="bare_metal", **keys)) == "a0-0"
    assert world.submit("more", gpus, machine="bare_metal", **keys).state == "queued"
    analysis = why(world.state, "more").analysis
    assert (analysis.ruled_out["machine"], "machine: virtual" in analysis.nearest) == (2, True)


def test_a_kind_of_machine_that_the_region_lacks_is_refused():
    with pytest.raises(RefusedError, match=r"can meet machine.*`machine: bare_metal`"):
        RecordedWorld(region(a=[1])).submit("j", 1, machine="virtual")


@pytest.mark.parametrize("gpus", [1, 0])
@pytest.mark.parametrize("exclusive_first", [True, False])
def test_an_exclusive_job_and_another_tenants_keep_apart_whichever_came_first(gpus, exclusive_first):
    world = RecordedWorld(region(a=[1], tenants=TENANTS))
    world.place("first", gpus, tenant="red", exclusive=exclusive_first)
    assert world.submit("second", gpus, tenant="blue", exclusive=not exclusive_first).state == "queued"
    assert why(world.state, "second").analysis.ruled_out == {"exclusive": 1}
    world.command(Cancel(ACTOR, "first"))
    world.run_until(1)
    assert world.job("second").state == "running"


def test_exclusive_jobs_of_one_tenant_share_a_node():
    world = RecordedWorld(region(a=[3], tenants=TENANTS))
    first, other, second = (
        node_of(world.place(name, 2, tenant=tenant, exclusive=True))
        for name, tenant in (("first", "red"), ("other", "blue"), ("second", "red"))
    )
    assert first == second != other


def test_a_node_with_a_faulty_gpu_can_be_had_alone_but_not_one_whose_gpus_others_use():
    world = RecordedWorld(region(a=[2], tenants=TENANTS))
    world.record(NodesRestricted("a", (Restriction("a0-0", foreign_gpus=(0, 1)),)))
    world.record(HealthChanged("a", "a0-1", "faulty", 0))
    assert node_of(world.place("j", 2, tenant="red", exclusive=True)) == "a0-1"


@pytest.mark.parametrize("exclusive_evicts", [True, False])
def test_a_claim_waits_for_the_other_tenant_to_leave_the_node_though_their_gpus_differ(exclusive_evicts):
    core = ScriptedCore(region(a=[1], tenants=TENANTS))
    core.run("low", 0, tenant="red", exclusive=not exclusive_evicts)
    core.submit("high", 1, tenant="blue", job_class="critical", exclusive=exclusive_evicts)
    assert (core.job("low").state, core.attempt("high").phase) == ("checkpointing", Phase.CLAIMED)
    core.end("low", "stopped")
    assert (core.status("low"), core.attempt("high").phase) == ("queued: no_room", Phase.HOLDING)


@pytest.mark.parametrize("seed", range(10))
def test_no_edge_is_ever_told_to_put_another_tenant_beside_exclusive_work(seed):
    chance, world = random.Random(seed), _CheckedWorld(region(a=[2, 2], tenants=TENANTS))
    for number in range(40):
        gpus = chance.choice([0, 1, 2, 4, 12])
        keys = {"tenant": chance.choice(["red", "blue"]), "exclusive": chance.random() < 0.4}
        keys |= {"job_class": chance.choice(["batch", "critical"]), "min_gpus": gpus // 2 or None}
        world.submit(f"j{number}", gpus, runs_s=chance.randint(5, 60), checkpoint_s=4, **keys)
        world.clock.at(world.clock.now_s + 3, lambda: None)
        world.run_until(world.clock.now_s + 3)
    assert fingerprint(restore(save(world.state))) == fingerprint(world.state)
    world.run_until(10**5)
    assert {each.outcome for each in world.state.jobs.by_age} == {"succeeded"}


class _CheckedWorld(RecordedWorld):
    def record(self, event):
        super().record(event)
        jobs = defaultdict(list)
        for attempt in self.state.attempts.values():
            for node in attempt.footprint.all_nodes() if attempt.phase is not Phase.CLAIMED else ():
                jobs[node].append(attempt.job)
        for own in jobs.values():
            assert len({job.tenant for job in own}) == 1 or not any(job.spec.exclusive for job in own)
