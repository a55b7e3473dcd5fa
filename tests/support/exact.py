"""Small seeded cases, and the best placement for size, found by trying every node in every rank order.

It times them with the reference model, reads no index and knows no layouts.
"""

import random
from collections import Counter
from itertools import combinations, compress
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.cost.traffic import traffic_of
from spanloom_gateway.core.demand import parallel_sizes
from spanloom_gateway.core.placement.search import Choice
from spanloom_schemas.log.gang import Devices
from tests.support.fabrics import occupy, search, with_network
from tests.support.placement_rules import bounds_check, check_placement
from tests.support.regions import RecordedWorld, hall, job, rack, region
from tests.support.transfers import Reference

FAMILIES = ("tree", "clos", "rails", "dragonfly", "torus", "nvlink", "spanning")
_SPINE_GBPS = 200
_GRIDS = [(2,), (3,), (4,), (5,), (6,), (2, 2), (2, 2), (2, 3), (3, 2), (2, 3), (3, 2)]


class Verdict(Struct):
    family: str
    exists: bool
    found: bool
    gap: float = 0  # over the whole step's communication
    network_gap: float = 0  # leaving out what never leaves a worker, which no placement changes


def judge(seed):
    family = FAMILIES[seed % len(FAMILIES)]
    where, world, spec = small_case(random.Random(seed), family)
    federation, choice = world.state.federation, search(world, spec)
    sizes = parallel_sizes(spec, spec.gpus)
    traffic = traffic_of(spec.model, sizes, spec.gpus_per_worker)
    reference = Reference(federation, sizes, traffic.flows, _SPINE_GBPS)
    crosses = [flow.leaves_workers for flow in traffic.flows]

    def cost(nodes, devices):
        seconds = reference.seconds(nodes, devices)
        return sum(seconds), sum(compress(seconds, crosses))

    best = min((cost(*mapping) for mapping in every_placement(where, world, spec)), default=None)
    if best is None or not isinstance(choice, Choice):
        return Verdict(family, best is not None, isinstance(choice, Choice))
    check_placement(where, spec, choice.as_placement())
    chosen = cost(choice.nodes, choice.devices)
    return Verdict(family, True, True, chosen[0] / best[0] - 1, chosen[1] / best[1] - 1)


def every_placement(where, world, spec):
    """Returns every valid mapping of workers. Of nodes that are alike and in one rack, one stands for all."""
    size, workers = spec.gpus_per_worker, spec.gpus // spec.gpus_per_worker
    slots = {name: list(_slots(cluster, size)) for name, cluster in world.state.clusters.items()}
    could_stay = any(
        sum(kind.gpus // size * count for kind, count in cluster.types.items()) >= workers
        for cluster in world.state.clusters.values()
    )
    keeps_bounds = bounds_check(where, spec)
    stays = [order for free in slots.values() for order in _orders(free, workers, keeps_bounds)]
    if stays or spec.within not in (None, "region") or (could_stay and spec.within is None):
        return stays
    return _orders([slot for free in slots.values() for slot in free], workers, keeps_bounds)


def _slots(cluster, size):
    """Yields each aligned run of free GPUs, with its nearest NICs and what tells its node from others."""
    is_torus = cluster.inventory.network and cluster.inventory.network.torus
    for group in cluster.inventory.groups:
        wiring = cluster.inventory.profiles[group.profile].wiring
        for node in map(cluster.nodes.get, group.names):
            likeness = node.name if is_torus else (group, node.held)
            for first in range(0, wiring.gpus - size + 1, size):
                gpus = tuple(range(first, first + size))
                if not any(node.held >> gpu & 1 for gpu in gpus):
                    nics = tuple(nic.name for nic in wiring.nics if set(nic.gpus) & set(gpus))
                    yield node, Devices(gpus, nics), likeness


def _orders(slots, workers, keeps_bounds, taken=()):
    if len(taken) == workers:
        ranks = [(node.cluster, node.name, gpu) for node, devices, _ in taken for gpu in devices.gpus]
        if keeps_bounds(ranks):
            yield [node for node, *_ in taken], [devices for _, devices, _ in taken]
        return
    used, tried = {node for node, *_ in taken}, set()
    for slot in slots:
        node, devices, likeness = slot
        key = (node if node in used else likeness, devices.gpus)
        if key not in tried:
            tried.add(key)
            yield from _orders(
                [other for other in slots if other is not slot], workers, keeps_bounds, (*taken, slot)
            )


def small_case(rng, family):
    size = 4 if family in ("rails", "nvlink") or rng.random() < 0.15 else 8
    grid = rng.choice(
        [grid for grid in _GRIDS if 2 < prod(grid) <= 4 or (size == 8 and family != "torus")] * 2
    )
    if family == "nvlink":
        grid = rng.choice(_GRIDS)
    halls = {name: _hall(rng, name, family) for name in ("ab" if family == "spanning" else "a")}
    where = region({"ab": 400} if len(halls) > 1 else None, **halls)
    world = RecordedWorld(where)
    nodes = [node for cluster in world.state.clusters.values() for node in cluster.nodes.values()]
    halves = [
        (node.name, range(first, first + size)) for node in nodes for first in range(0, node.type.gpus, size)
    ]
    free = min(len(halves), prod(grid) + rng.choice([-1, 0, 1, 1, 2, 2, 3]), 8)
    for name, gpus in rng.sample(halves, len(halves) - free):
        occupy(world, name, gpus=gpus)
    return where, world, _job(rng, family, size, grid)


def _hall(rng, name, family):
    if family == "torus":
        shape = rng.choice([(8,), (3, 3), (4, 3), (4, 4), (2, 2, 3)])
        torus = {"shape": shape, "link_gbps": rng.choice([100, 400]), "wrap": rng.random() < 0.7}
        return with_network(hall(name, *[shape[-1]] * prod(shape[:-1])), torus=torus)
    count = rng.randint(1, 2) if family == "spanning" else rng.randint(3, 5)
    blocks = [f"b{rng.randrange(4 if family == 'dragonfly' else 2)}" for _ in range(count)]
    racks = [
        rack(rng.randint(2, 4), "tray", block=block, nvlink=rng.choice([f"nvl{at}", f"nvl-{block}"]))
        if family == "nvlink"
        else rack(rng.randint(2, 4), rng.choice(["hgx"] * 7 + ["pairs"]), block=block)
        for at, block in enumerate(blocks)
    ]
    inventory = hall(name, *racks)
    ratios = {level: rng.choice([1, 2, 4, 7]) for level in inventory.levels}
    if family == "dragonfly":
        pairs = [
            {"between": ends, "links": rng.randint(1, 4)} for ends in combinations(sorted(set(blocks)), 2)
        ]
        return with_network(inventory, dragonfly={"link_gbps": 100, "pairs": pairs})
    if family == "rails":
        return with_network(inventory, rails=rng.choice(inventory.levels), oversubscription=ratios)
    if family == "tree":
        return inventory
    return with_network(inventory, oversubscription=ratios, sharp=rng.random() < 0.2)


def _job(rng, family, size, grid):
    outer = rng.sample(["data", "pipeline", "data", "pipeline", "context", "expert"], len(grid))
    sizes = Counter(dict.fromkeys(("tensor", "context", "expert", "data", "pipeline"), 1))
    for dimension, side in zip(outer, grid, strict=True):
        sizes[dimension] *= side
    sizes[rng.choice(["tensor", "tensor", "data"])] *= size
    if family == "nvlink" and sizes["data"] % 2 == 0 and sizes["tensor"] > 1 and rng.random() < 0.5:
        sizes["data"], sizes["tensor"] = sizes["data"] // 2, 2 * sizes["tensor"]
    order = (
        ["tensor", *rng.sample(["context", "expert", "data", "pipeline"], 4)] if rng.random() < 0.3 else []
    )
    parameters = rng.choice([1, 7, 70]) * 10**9
    model = {
        "parameters": parameters,
        "expert_parameters": parameters // 2 if sizes["expert"] > 1 else 0,
        "global_batch": rng.choice([16, 128, 1024]),
        "zero": rng.choice([0, 0, 1, 3]),
    }
    bound = (
        {"groups_within": {rng.choice(outer): rng.choice(["rack", "block"])}} if rng.random() < 0.25 else {}
    )
    spec = job("j", prod(sizes.values()), parallelism={**sizes, "order": order}, model=model, **bound)
    within = "region" if family == "spanning" else rng.choice([None] * 7 + ["block"])
    return replace(spec, gpus_per_worker=size, within=within, spine_gbps=_SPINE_GBPS)
