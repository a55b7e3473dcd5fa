"""The promises of sharing and preemption, on seeded days. Set SHARING_SEEDS to play more of them."""

import os
import random
from collections import Counter
from fractions import Fraction

import pytest

from spanloom.files.region import leaf_paths
from spanloom_gateway.core.commands import RefusedError, Schedule, Submit
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.decide.round import next_deadline_s
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.explain import plan, why
from spanloom_gateway.core.queries.preview import preview
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import GangStopped
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.contention import LAST_INPUT_S, Day, random_entry, random_shape
from tests.support.invariants import fingerprint
from tests.support.regions import ACTOR, RecordedWorld, entry, region
from tests.support.sharing_rules import FloorWatch, WatchedWorld, check_nothing_could_start, waiting_jobs

SEEDS = range(int(os.environ.get("SHARING_SEEDS", "24")))
SEEDS_THAT_ONCE_LOOPED = [36, 79, 84, 91, 138, 499]


@pytest.mark.parametrize("seed", sorted({*SEEDS, *SEEDS_THAT_ONCE_LOOPED}))
def test_floors_and_ceilings_hold_nothing_waits_needlessly_and_evictions_stop(seed):
    day, floors = Day(seed), FloorWatch()

    def at_rest(world):
        floors(world)
        check_nothing_could_start(world)

    world = WatchedWorld(day.region, at_rest)
    day.set_on(world)
    world.run_until(10**7)
    assert next_deadline_s(world.state, world.memory, world.clock.now_s) is None
    assert not decide(world.state, Schedule(), 10**9, world.memory), (
        "no wake-up was set for something that time brings"
    )
    replayed = RegionState()
    for event in world.events:
        evolve(replayed, event)
    assert fingerprint(replayed) == fingerprint(world.state)


def test_the_days_bring_about_every_kind_of_stop():
    codes = set()
    for seed in (10, 15, 20, 29, 155):
        day = Day(seed)
        world = RecordedWorld(day.region)
        day.set_on(world)
        world.run_until(LAST_INPUT_S)
        codes |= {event.reason.code for event in world.events if isinstance(event, GangStopped)}
    assert codes >= {"preempted", "shrunk", "grown", "hardware_fault", "drained", "throttled", "link_shrunk"}


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_rounds_and_dry_runs_leave_the_state_untouched(seed):
    day = Day(seed)
    world = RecordedWorld(day.region)
    day.set_on(world)
    for until_s in range(400, LAST_INPUT_S, 400):
        world.run_until(until_s)
        state, now_s = world.state, world.clock.now_s
        probe = random_entry(day.rng, f"probe-{until_s}", day.rng.choice(day.leaves))
        world.workload.add(probe.job.name, probe)
        try:
            world.command(Submit(ACTOR, probe.job.name, probe.job))
        except RefusedError:
            continue
        before = fingerprint(state)
        decided = decide(state, Schedule(), now_s, world.memory)
        plan(state, probe.job, now_s)
        preview(state, day.random_config(), now_s)
        for job in waiting_jobs(state):
            why(state, job.id)
        assert fingerprint(state) == before
        assert not decided or decide(state, Schedule(), now_s, world.memory) == decided


def weighted_tree(rng, shape, ceilings=()):
    return tuple(
        Tenant(
            f"t{at}",
            rng.choice([1, 1, 2, 3, 5]),
            ceiling={"gpus": rng.choice(ceilings)} if ceilings and rng.random() < 0.25 else {},
            children=weighted_tree(rng, below, ceilings),
        )
        for at, below in enumerate(shape)
    )


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_no_gang_starves_behind_an_endless_stream_of_small_jobs(seed):
    """Each small job is replaced as it starts, so the region is never idle of its own accord."""
    rng, longest_s = random.Random(seed), 200
    tenants = weighted_tree(rng, random_shape(rng), ceilings=[16, 24])
    leaves = list(leaf_paths(tenants))
    world = RecordedWorld(region(a=[2, 2], tenants=tenants, policy=Policy(min_run_s=600)))
    gangs = []
    for step in range(400):
        while len(world.state.queue.bucket_of) < 8:
            name = f"small-{len(world.state.jobs)}"
            keys = {
                "runs_s": rng.randint(50, longest_s),
                "checkpoint_s": rng.choice([5, None]),
                "tenant": rng.choice(leaves),
            }
            world.submit(name, rng.choice([1, 2, 4, 8]), **keys)
        if step in (3, 5):
            gangs.append(world.submit(f"gang-{step}", 16, tenant=rng.choice(leaves), runs_s=100).id)
        if step > 5 and all(world.state.jobs[gang].runs for gang in gangs):
            return
        world.run_until(step * 10)
    pytest.fail(f"a gang still waits after {4000 // longest_s} times the longest job")


def water_fill(tenants, amount, wanted, prefix=""):
    """Each level shares what its parent got by weight, and hands on what a branch cannot use."""
    usable = {each.name: _usable(each, wanted, prefix) for each in tenants}
    by_need, shares = sorted(tenants, key=lambda each: Fraction(usable[each.name], each.weight)), {}
    for at, each in enumerate(by_need):
        share = min(usable[each.name], Fraction(amount * each.weight, sum(t.weight for t in by_need[at:])))
        amount -= share
        path = prefix + each.name
        shares |= water_fill(each.children, share, wanted, path + "/") if each.children else {path: share}
    return shares


def _usable(tenant, wanted, prefix):
    path = prefix + tenant.name
    below = sum(_usable(child, wanted, path + "/") for child in tenant.children)
    return min(below + wanted.get(path, 0), tenant.ceiling.get("gpus", 10**6))


@pytest.mark.parametrize("seed", SEEDS)
def test_shares_match_water_filling(seed):
    rng = random.Random(seed)
    tenants = weighted_tree(rng, random_shape(rng), ceilings=[5, 20, 40])
    wanted = {leaf: rng.choice([0, 3, 10, 96, 96]) for leaf in leaf_paths(tenants)}
    world = RecordedWorld(region(a=[6, 6], tenants=tenants))
    arrivals = [entry(f"{leaf}-{at}", 1, tenant=leaf) for leaf, jobs in wanted.items() for at in range(jobs)]
    for each in rng.sample(arrivals, len(arrivals)):
        world.workload.add(each.job.name, each)
        world.command(Submit(ACTOR, each.job.name, each.job))
    world.run_until(0)
    held = Counter(gang.job.tenant for gang in world.state.attempts.values())
    for leaf, share in water_fill(tenants, 96, wanted).items():
        # Each level rounds to whole GPUs, and one leaf may pay for the rounding up of all the others.
        assert -len(wanted) < held[leaf] - share <= leaf.count("/") + 2, (leaf, held[leaf], float(share))
