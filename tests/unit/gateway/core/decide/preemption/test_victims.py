"""Who gives way to whom, and how: stopping, shrinking and moving."""

import pytest

from spanloom_gateway.core import effort
from spanloom_gateway.core.commands import Cancel, Submit
from spanloom_gateway.core.queries.explain import why
from spanloom_schemas.log.observations import CheckpointSaved
from spanloom_schemas.spec.region import CLASSES, Policy, Tenant
from tests.support.regions import ACTOR, RecordedWorld, entry, rack, region
from tests.support.stories import advance, endings, nodes, running, sizes


def lending(floor_gpus, spine=None, guest_gpus=0, **parts):
    guest = Tenant("guest", floor={"gpus": guest_gpus} if guest_gpus else {}, classes=CLASSES)
    return RecordedWorld(region(spine, tenants=(Tenant("owner", floor={"gpus": floor_gpus}), guest), **parts))


def lend(world, name, gpus, **keys):
    world.place(name, gpus, tenant="guest", **{"checkpoint_s": 0} | keys)


@pytest.mark.parametrize("saver", ["x", "y", "z"])
def test_the_victim_is_the_job_that_saved_last(saver):
    world = lending(8, a=[3])
    for name in "xyz":
        lend(world, name, 8, checkpoint_s=None, checkpoint_grace_s=0)
    advance(world, 500)
    world.record(CheckpointSaved("a", world.state.jobs[saver].attempt.id))
    advance(world, 10)
    world.place("claim", 8, tenant="owner")
    assert running(world) == {"x", "y", "z", "claim"} - {saver}


def test_a_lower_class_gives_way_before_a_higher():
    world = lending(8, a=[1], b=[1])
    lend(world, "serving", 8, job_class="inference")
    lend(world, "training", 8)
    world.place("claim", 8, tenant="owner")
    assert running(world) == {"serving", "claim"}


def test_nothing_is_evicted_unless_the_job_then_fits():
    world = lending(16, guest_gpus=8, a=[2], b=[1])
    lend(world, "pinned", 8, clusters=["a"], preemptible=False)
    lend(world, "borrower", 8, clusters=["a"])
    assert world.submit("claim", 16, tenant="owner").reason.code == "floor_blocked"
    assert running(world) == {"pinned", "borrower"}


@pytest.mark.parametrize(("guest_gpus", "code"), [(0, "about_to_start"), (8, "floor_blocked")])
def test_before_its_first_round_a_claim_is_called_blocked_only_if_it_is(guest_gpus, code):
    world = lending(8, guest_gpus=guest_gpus, a=[1], b=[1])
    lend(world, "there", 8, clusters=["a"])
    world.command(Submit(ACTOR, "claim", entry("claim", 8, tenant="owner", clusters=["a"]).job))
    assert world.job("claim").reason.code == why(world.state, "claim").job.reason.code == code


def test_a_long_search_for_victims_is_left_to_why(monkeypatch):
    world = lending(8, guest_gpus=8, a=[1], b=[1])
    lend(world, "there", 8, clusters=["a"])
    monkeypatch.setattr(effort, "MAX_INLINE_STEPS", 0)
    assert world.submit("claim", 8, tenant="owner", clusters=["a"]).reason.code == "no_room"
    assert why(world.state, "claim").job.reason.code == "floor_blocked"


def test_a_claim_frees_spine_bandwidth_as_well_as_gpus():
    world = lending(24, {"ab": 100}, a=[1, rack(2, "pcie")], b=[2, rack(1, "pcie")])
    lend(world, "across", 12, accelerator={"models": ["L40S"]})
    world.place("claim", 24, tenant="owner", accelerator={"models": ["H100"]})
    assert endings(world, "across") == ["preempted"]


def test_an_elastic_job_shrinks_to_one_of_its_sizes_before_anything_is_stopped():
    world = lending(8, a=[5])
    lend(world, "rigid", 8)
    lend(world, "elastic", 32, min_gpus=8, sizes=[8, 16, 32])
    world.place("claim", 8, tenant="owner")
    assert (sizes(world, "elastic"), endings(world, "rigid")) == ([32, 16], [None])


def test_a_shrunken_job_grows_back_after_the_quiet_time():
    world = lending(8, a=[4], policy=Policy(grow_after_s=300))
    lend(world, "elastic", 32, min_gpus=8)
    world.place("claim", 8, tenant="owner", runs_s=50)
    advance(world, 1000)
    assert sizes(world, "elastic") == [32, 24, 32]
    assert world.job("elastic").runs[-1].start_s == 300


@pytest.mark.parametrize(("keys", "most_runs"), [({}, 1), ({"min_gpus": 8}, 6)])
def test_a_ramp_of_small_claims_seldom_restarts_a_large_job(keys, most_runs):
    world = lending(128, a=[32])
    lend(world, "large", 256, checkpoint_s=5, **keys)
    for at in range(16):
        world.submit(f"claim-{at}", 8, tenant="owner")
        advance(world, 20)
    assert running(world) >= {f"claim-{at}" for at in range(16)}
    assert len(world.job("large").runs) <= most_runs


def test_a_preempted_job_waits_for_the_model_that_it_ran_on():
    world = lending(8, a=[1, rack(2, "pcie")])
    lend(world, "plug", 8, accelerator={"models": ["L40S"]}, runs_s=10)
    lend(world, "any", 8)
    advance(world, 10)
    world.place("claim", 8, tenant="owner", accelerator={"models": ["H100"]})
    assert running(world) == {"claim"}


def scatter(world, **keys):
    """Leaves a 4-GPU job on each of two nodes."""
    for name in ("left", "plug", "right"):
        lend(world, name, 4, **keys)
    world.command(Cancel(ACTOR, "plug"))
    advance(world, 0)
    assert nodes(world, "left") != nodes(world, "right")


@pytest.mark.parametrize(
    ("budget", "checkpoint_s", "starts"), [(4, 0, True), (3, 0, False), (64, None, False)]
)
def test_defragmentation_moves_jobs_that_checkpoint_within_its_budget(budget, checkpoint_s, starts):
    world = lending(0, a=[2], policy=Policy(defrag_gpus_per_hour=budget))
    scatter(world, checkpoint_s=checkpoint_s)
    world.submit("large", 8, tenant="guest")
    advance(world, 100)
    assert running(world) == {"left", "right"} | ({"large"} if starts else set())
    assert (endings(world, "left") + endings(world, "right")).count("migrated") == starts


def test_a_floors_claim_moves_a_protected_job_that_is_in_its_way():
    world = lending(8, guest_gpus=8, a=[2], policy=Policy(defrag_gpus_per_hour=0))
    scatter(world)
    world.place("claim", 8, tenant="owner")
    assert running(world) == {"left", "right", "claim"}
    assert nodes(world, "left") == nodes(world, "right")


def test_a_floors_claim_moves_the_job_that_has_somewhere_to_go():
    world = lending(16, guest_gpus=12, a=[2], b=[2])
    lend(world, "bound", 4, clusters=["a"])
    world.place("plug", 4, tenant="owner", clusters=["a"])
    world.place("other-plug", 8, tenant="owner", clusters=["a"])
    lend(world, "roaming", 8)
    for name in ("plug", "other-plug"):
        world.command(Cancel(ACTOR, name))
    advance(world, 0)
    world.place("claim", 16, tenant="owner")
    assert (endings(world, "bound"), endings(world, "roaming")) == ([None], ["migrated", None])
