"""Random jobs on random, part-used regions: what is placed is valid, and what plainly fits is placed."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.decide.admission import resolve
from spanloom_gateway.core.demand import host_resources
from spanloom_gateway.core.placement.search import Choice, has_room
from spanloom_gateway.core.queries.explain import plan
from spanloom_gateway.core.topology.footprint import footprint_of
from tests.support.fabrics import analyse, search
from tests.support.placement_rules import check_placement
from tests.support.random_regions import (
    random_health,
    random_job,
    random_network,
    random_region,
    random_training_job,
)
from tests.support.regions import RecordedWorld, job


def book(world, where, spec, choice):
    placement = choice.as_placement()
    check_placement(where, spec, placement)
    footprint = footprint_of(world.state.federation, placement, host_resources(spec))
    holdings = [*footprint.nodes.values(), footprint.links]
    for holds in holdings:
        holds.take()
    for holds in footprint.nodes.values():
        assert holds.broken_node() is None
        assert not holds.overbooked_nodes()
    assert not footprint.links.overbooked_links()
    return holdings


def churn(rng, world, where, booked):
    if booked and rng.random() < 0.4:
        for holds in booked.pop(rng.randrange(len(booked))):
            holds.release()
    if rng.random() < 0.1:
        world.record(random_health(rng, where))


@pytest.mark.parametrize("batch", [0, *(pytest.param(batch, marks=pytest.mark.slow) for batch in (1, 2))])
def test_every_placement_keeps_every_promise(batch):
    rng, seen = random.Random(batch), Counter()
    for _ in range(20):
        where = random_region(rng)
        world, booked = RecordedWorld(where), []
        for _ in range(60):
            churn(rng, world, where, booked)
            spec = random_job(rng, "j", where)
            found, told = search(world, spec), plan(world.state, spec, 0)
            assert told.fits == isinstance(found, Choice) == (told.reason is None)
            if isinstance(found, Choice):
                booked.append(book(world, where, spec, found))
                seen.update(placed=1, spanning=bool(found.spine), bound=bool(spec.groups_within))
    assert min(seen.values()) > 0, "the generator no longer reaches every kind of placement"


@pytest.mark.parametrize("batch", range(3))
def test_comparing_costs_on_any_network_keeps_every_promise_and_loses_no_placement(batch):
    rng, seen = random.Random(batch), Counter()
    for _ in range(15):
        where = random_region(rng)
        hardware = {
            name: replace(own, inventory=random_network(rng, own.inventory))
            for name, own in where.hardware.items()
        }
        where = replace(where, hardware=hardware)
        world, booked = RecordedWorld(where), []
        for _ in range(30):
            churn(rng, world, where, booked)
            spec = random_training_job(rng, "j", where)
            found = search(world, spec)
            assert isinstance(found, Choice) == has_room(
                world.state.federation, resolve(world.state, spec).demand
            )
            if isinstance(found, Choice):
                estimate = analyse(world, spec, found).estimate
                assert (estimate is not None) == bool(spec.model and spec.gpus)
                booked.append(book(world, where, spec, found))
                seen.update(
                    estimated=bool(estimate), spanning=bool(found.spine), bound=bool(spec.groups_within)
                )
    assert min(seen.values()) > 0, "the generator no longer reaches every kind of placement"


def room_by_domain(world, spec):
    """Workers that fit, by model and by domain of `within`, counted node by node."""
    room, tensor = Counter(), spec.parallelism.tensor
    for name, cluster in world.state.clusters.items():
        inventory = cluster.inventory
        for group in inventory.groups:
            profile = inventory.profiles[group.profile]
            for node in map(cluster.nodes.get, group.names):
                domains = {"region": (), "cluster": name, "node": node} | {
                    level: (name, group.path[: at + 1]) for at, level in enumerate(inventory.levels)
                }
                if spec.within in domains and node.health not in ("faulty", "down"):
                    free = {gpu for gpu in range(node.type.gpus) if not (node.held | node.faulty) >> gpu & 1}
                    pieces = [free.intersection(each) for each in profile.wiring.islands or [free]]
                    gpus = sum(len(piece) // tensor * tensor for piece in pieces)
                    by_cpus = (1000 * profile.cpus - node.host_used[0]) // (1000 * spec.per_worker.cpus)
                    room[profile.model, domains[spec.within]] += min(gpus // spec.gpus_per_worker, by_cpus)
    return room


@pytest.mark.parametrize("batch", range(6))
def test_a_search_succeeds_exactly_when_a_plain_count_finds_room(batch):
    rng, outcomes = random.Random(batch), set()
    for _ in range(6):
        where = random_region(rng, gbps=[10**6])
        world, booked = RecordedWorld(where), []
        for _ in range(60):
            churn(rng, world, where, booked)
            each, workers = rng.choice([1, 2, 3, 4, 6, 8, 16]), rng.choice([1, 2, 3, 5, 8, 13, 21])
            spec = job(
                "j",
                each * workers,
                gpus_per_worker=each,
                per_worker={"cpus": rng.choice([1, 1, 20])},
                parallelism={"tensor": rng.choice([size for size in (1, 2, 4) if each % size == 0])},
                within=rng.choice(["node", "cluster", "region", "rack", "block"]),
            )
            try:
                found = search(world, spec)
            except RefusedError:  # no hall has that level
                continue
            fits = max(room_by_domain(world, spec).values(), default=0) >= workers
            assert isinstance(found, Choice) == fits, spec
            outcomes.add(fits)
            if fits:
                booked.append(book(world, where, spec, found))
    assert outcomes == {True, False}
