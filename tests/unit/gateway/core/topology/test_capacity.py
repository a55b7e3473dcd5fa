"""The capacity index equals a plain recount, whatever happens to the nodes."""

import random
from collections import Counter

import pytest

from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.shape import SLOTS, WorkerShape
from spanloom_schemas.spec.job import MAX_WORKERS
from tests.support.random_regions import random_hall
from tests.support.regions import hall, without_node


def random_shape(rng, cluster):
    kind = rng.choice(list(cluster.types))
    gpus = rng.choice([0, 1, 1, 2, 3, 4, 8]) if kind.gpus else 0
    return WorkerShape(
        model=kind.profile.model if gpus else None,
        gpus=gpus,
        host=rng.choice([(0, 0, 0), (20_000, 0, 0), (500, 100_000, 50_000)]),
        min_hbm_gib=0,
        node_gpus=range(65),
        island_gpus=rng.choice([1, gpus or 1, 2 * gpus or 1]),
        multiples=tuple(rng.choice([1, 1, 1, 2, 4]) for _ in range(len(cluster.tree.levels) + 1)),
        throttled_too=rng.random() < 0.5,
    )


def workers_that_fit(node, shape):
    profile, wiring = node.type.profile, node.type.profile.wiring
    slow = node.throttled or node.health == "throttled"
    if node.health in ("faulty", "down") or (slow and not shape.throttled_too):
        return 0
    if shape.model not in (None, profile.model):
        return 0
    totals = (profile.cpus, profile.memory_gib, profile.nic_gbps * len(wiring.nics))
    host = zip(totals, node.host_used, shape.host, strict=True)
    most = min([MAX_WORKERS, *((1000 * total - used) // each for total, used, each in host if each)])
    step = shape.multiples[-1]
    if shape.gpus:
        group = 1 if node.type.in_nvlink_domain else shape.island_gpus
        free = {gpu for gpu in range(wiring.gpus) if not (node.held | node.faulty) >> gpu & 1}
        usable = sum(len(free.intersection(each)) // group * group for each in wiring.islands or [free])
        most, step = min(most, usable // shape.gpus), max(step, group // shape.gpus)
    return max(most // step * step, 0)


def check_capacity(cluster, shape):
    capacity, levels = cluster.capacity(shape), cluster.tree.levels
    sums, leaves_by_fit = Counter(), Counter()
    for leaf in cluster.leaves:
        fitting = {1 << node.position: workers_that_fit(node, shape) for node in leaf.nodes}
        by_fit = capacity.nodes_by_fit[leaf.index]
        assert {bit: sum(fit & SLOTS for fit in by_fit if by_fit[fit] & bit) for bit in fitting} == fitting
        leaves_by_fit.update(dict.fromkeys(by_fit, 1 << leaf.index))
        sums[levels[-1].paths[leaf.index]] = sum(fitting.values())
    assert capacity.leaves_by_fit == dict(leaves_by_fit)
    for depth in reversed(range(len(levels))):
        multiple, above, buckets = shape.multiples[depth], Counter(), Counter()
        slots = [sums[path] // multiple * multiple for path in levels[depth].paths]
        for domain, (path, own) in enumerate(zip(levels[depth].paths, slots, strict=True)):
            above[path[:-1]] += own
            buckets[own] += 1 << domain
        del buckets[0]
        assert capacity.slots[depth] == slots
        assert capacity.domains_by_slots[depth] == dict(buckets)
        sums = above
    assert capacity.total == slots[0]


@pytest.mark.parametrize("seed", range(40))
def test_every_count_equals_a_recount_under_bookings_faults_and_new_inventories(seed):
    rng = random.Random(seed)
    cluster, taken = Cluster("a", random_hall(rng, "a")), []
    shapes = [random_shape(rng, cluster) for _ in range(4)]
    for _ in range(150):
        node, step = rng.choice(list(cluster.nodes.values())), rng.random()
        if step < 0.4:
            booking = (rng.getrandbits(16) & node.type.all_gpus & ~node.held, rng.choice(shapes).host)
            node.take(*booking)
            taken.append((node, booking))
        elif step < 0.75 and taken:
            node, booking = taken.pop(rng.randrange(len(taken)))
            node.release(*booking)
        elif step < 0.9:
            health = rng.choice(["healthy", "healthy", "throttled", "faulty", "down"])
            cluster.set_health(node, health, rng.choice([None, rng.randrange(17)]))
        elif step < 0.96:
            cluster.refresh_indexes()
        else:
            cluster = Cluster("a", random_hall(rng, "a"), cluster)
            shapes = [random_shape(rng, cluster) for _ in range(4)]
        check_capacity(cluster, rng.choice(shapes))  # the others fall behind, and must catch up


def test_hidden_nodes_count_for_nothing_until_they_are_shown_again():
    cluster = Cluster("a", hall("a", 2, 2))
    shape = WorkerShape("H100", 1, (0, 0, 0), 0, range(65), 1, (1, 1, 1, 1))

    def free_by_rack(*hidden):
        cluster.hide(hidden)
        assert {name for name, node in cluster.nodes.items() if cluster.is_hidden(node)} == set(hidden)
        return cluster.capacity(shape).slots[-1]

    assert free_by_rack("a0-0") == [8, 16]
    assert free_by_rack() == [16, 16]
    cluster.nodes["a0-1"].take(0b111, (0, 0, 0))
    assert free_by_rack() == [13, 16]
    assert free_by_rack("a0-0") == [5, 16]
    assert free_by_rack("a1-0", "a1-1") == [13, 0]


def test_an_index_that_was_dropped_for_newer_ones_is_right_when_it_returns():
    cluster = Cluster("a", hall("a", 2, 2))
    shapes = [WorkerShape("H100", 1, (1000 + at, 0, 0), 0, range(65), 1, (1, 1, 1, 1)) for at in range(100)]
    assert {cluster.capacity(shape).total for shape in shapes} == {32}
    cluster.nodes["a0-0"].take(0b111, (0, 0, 0))
    assert {cluster.capacity(shape).total for shape in reversed(shapes)} == {29}


def test_a_node_that_leaves_and_returns_keeps_its_bookings():
    whole, shape = hall("a", 2), WorkerShape("H100", 1, (0, 0, 0), 0, range(65), 1, (1, 1, 1, 1))
    cluster = Cluster("a", whole)
    cluster.nodes["a0-0"].take(0b111, (0, 0, 0))
    cluster = Cluster("a", without_node(whole, "a0-0"), cluster)
    assert cluster.capacity(shape).total == 8
    assert Cluster("a", whole, cluster).capacity(shape).total == 13
