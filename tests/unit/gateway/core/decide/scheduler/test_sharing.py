"""Floors, shares, reservations and changes to the tenant tree."""

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.commands import Cancel, Configure, RefusedError
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.queries.preview import preview
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.regions import ACTOR, RecordedWorld, rack, region
from tests.support.stories import advance, endings, running

H100, L40S = {"models": ["H100"]}, {"models": ["L40S"]}


def cancel(world, name):
    world.command(Cancel(ACTOR, name))
    advance(world, 0)


def test_an_idle_floor_is_lent_to_the_nearest_relatives_first():
    lab = Tenant("lab", children=(Tenant("idle", floor={"gpus": 24}), Tenant("sibling")))
    world = RecordedWorld(region(a=[4], tenants=(Tenant("stranger"), lab, Tenant("first"))))
    world.place("plug", 32, tenant="first")
    for at in range(4):
        world.submit(f"stranger-{at}", 8, tenant="stranger")
        world.submit(f"sibling-{at}", 8, tenant="lab/sibling")
    cancel(world, "plug")
    assert running(world) == {"sibling-0", "sibling-1", "sibling-2", "stranger-0"}


def test_children_share_their_parents_unassigned_floor_by_weight():
    children = (Tenant("x", 3), Tenant("y", 1, floor={"gpus": 8}))
    world = RecordedWorld(region(a=[4], tenants=(Tenant("lab", floor={"gpus": 24}, children=children),)))
    assert [each.floor for each in tenant_tree(world.state).tenants[0].children] == [{"gpus": 12}] * 2


def test_borrowing_one_model_does_not_weaken_a_floor_on_another():
    tenants = (Tenant("owner", floor={"gpus": 8, "gpus/H100": 8}), Tenant("guest"))
    world = RecordedWorld(region(a=[1, rack(2, "pcie")], tenants=tenants))
    world.place("borrowed", 8, tenant="owner", accelerator=L40S)
    world.place("guest", 8, tenant="guest", accelerator=H100, checkpoint_s=0)
    world.place("claim", 8, tenant="owner", accelerator=H100)
    assert running(world) == {"borrowed", "claim"}


def test_a_floors_claim_waits_for_its_own_model_though_another_is_free():
    tenants = (Tenant("owner", floor={"gpus/H100": 4}), Tenant("guest"))
    world = RecordedWorld(region(a=[1, rack(1, "pcie")], tenants=tenants))
    world.place("guest", 8, tenant="guest", checkpoint_s=5)
    world.submit("claim", 4, tenant="owner")
    advance(world, 5)
    assert world.state.jobs["claim"].runs[0].placement.model == "H100"


@pytest.mark.parametrize(("half_life_s", "first"), [(None, "heavy"), (3600, "light")])
def test_recent_use_counts_only_with_a_half_life(half_life_s, first):
    tenants = (Tenant("heavy"), Tenant("light"), Tenant("other"))
    policy = Policy(min_run_s=10**6, half_life_s=half_life_s)
    world = RecordedWorld(region(a=[1], tenants=tenants, policy=policy))
    world.place("past", 8, tenant="heavy", runs_s=3600)
    world.submit("holder", 8, tenant="other", runs_s=10)
    world.submit("heavy", 8, tenant="heavy")
    world.submit("light", 8, tenant="light")
    advance(world, 3700)
    assert running(world) == {first}


def test_floors_beyond_the_healthy_hardware_are_scaled_together_with_a_warning():
    tenants = (Tenant("x", floor={"gpus": 24}), Tenant("y", floor={"gpus": 8}))
    world = RecordedWorld(region(a=[4], tenants=tenants))
    world.record(HealthChanged("a", "a0-0", "down"))
    tree = tenant_tree(world.state)
    assert [each.floor["gpus"] for each in tree.tenants] == [18, 6]
    assert tree.warnings == [
        "Floors promise 32 gpus, but the healthy hardware has 24, so they are all scaled down."
    ]
    world.record(HealthChanged("a", "a0-0", "healthy"))
    assert tenant_tree(world.state).warnings == []


def test_the_tree_shows_use_borrowing_and_the_dominant_resource():
    world = RecordedWorld(region(a=[2], b=[2], tenants=(Tenant("x", floor={"gpus": 2}),)))
    for hall in "ab":
        world.place(hall, 2, clusters=[hall], per_worker={"cpus": 64})
    (view,) = tenant_tree(world.state).tenants
    assert (view.used["gpus"], view.borrowed) == (4, {"gpus": 2})
    assert (view.dominant_resource, view.share) == ("cpus", 0.5)


def test_a_tenants_cap_shortens_the_grace_that_a_job_asks_for():
    tenants = (Tenant("owner", floor={"gpus": 8}), Tenant("lab", most_grace_s=30, children=(Tenant("x"),)))
    world = RecordedWorld(region(a=[1], tenants=tenants))
    world.place("deaf", 8, tenant="lab/x", checkpoint_grace_s=600)
    world.submit("claim", 8, tenant="owner")
    assert why(world.state, "claim").latest_start_s == 30
    advance(world, 100)
    assert world.job("claim").runs[0].start_s == 30


def test_why_gives_the_place_in_line_and_the_latest_start_that_time_limits_allow():
    world = RecordedWorld(region(a=[1], policy=Policy(most_grace_s=60)))
    world.place("limited", 8, time_limit_s=1000, checkpoint_grace_s=20, priority=5)
    for name, priority in (("old", 0), ("young", 0), ("urgent", 1)):
        world.submit(name, 8, priority=priority)
    answers = [why(world.state, name) for name in ("urgent", "old", "young")]
    assert [each.place_in_line for each in answers] == [1, 2, 3]
    assert [each.latest_start_s for each in answers] == [1000 + 20 + 60, None, None]


def test_backfill_with_no_time_limit_delays_a_reservation_by_one_grace():
    world = RecordedWorld(region(a=[2]))
    world.place("first", 8, runs_s=500)
    world.submit("gang", 16)
    world.place("backfill", 8, checkpoint_s=45, checkpoint_grace_s=30)
    advance(world, 1000)
    assert world.job("gang").runs[0].start_s == 530
    assert endings(world, "backfill") == ["preempted"]


def test_needier_tenants_waiting_for_one_model_do_not_hide_a_gang_waiting_for_another():
    tenants = (*(Tenant(f"t{at}") for at in range(12)), Tenant("rich"), Tenant("late"))
    world = RecordedWorld(region(a=[1, rack(2, "pcie")], tenants=tenants))
    world.place("plug", 8, tenant="rich", accelerator=H100)
    for at in range(12):
        world.submit(f"needy-{at}", 8, tenant=f"t{at}", accelerator=H100)
    world.place("first", 4, tenant="late", accelerator=L40S, runs_s=100)
    world.submit("gang", 8, tenant="late", accelerator=L40S)
    world.place("backfill", 4, tenant="rich", accelerator=L40S, checkpoint_s=0)
    advance(world, 100)
    assert "gang" in running(world)


def test_fair_share_evicts_only_after_the_least_run():
    world = RecordedWorld(region(a=[2], tenants=(Tenant("x"), Tenant("y")), policy=Policy(min_run_s=300)))
    for name in ("x0", "x1"):
        world.place(name, 8, tenant="x", checkpoint_s=0)
    world.submit("y0", 8, tenant="y")
    world.submit("y1", 8, tenant="y")
    advance(world, 10_000)
    assert world.job("y0").runs[0].start_s == 300
    assert not world.job("y1").runs


def test_a_preview_names_the_jobs_that_applying_the_change_then_evicts():
    world = RecordedWorld(region(a=[2], tenants=(Tenant("x"), Tenant("y"))))
    world.place("guest", 16, tenant="x", checkpoint_s=0)
    world.submit("claim", 8, tenant="y")
    config = replace(world.state.config, tenants=(Tenant("x"), Tenant("y", floor={"gpus": 20})))
    report = preview(world.state, config, 0)
    assert ([each.name for each in report.evicted], len(report.warnings)) == (["guest"], 1)
    advance(world, 0)
    assert running(world) == {"guest"}
    world.command(Configure(ACTOR, config))
    advance(world, 0)
    assert running(world) == {"claim"}


@pytest.mark.parametrize("instead", [Tenant("z"), Tenant("x", children=(Tenant("below"),))])
def test_a_tenant_with_jobs_must_stay_a_leaf(instead):
    world = RecordedWorld(region(a=[1], tenants=(Tenant("x"),)))
    world.place("mine", 1)
    with pytest.raises(RefusedError, match="tenant x still has jobs, such as mine"):
        world.command(Configure(ACTOR, replace(world.state.config, tenants=(instead,))))
    assert list(world.state.accounts) == ["", "x"]
