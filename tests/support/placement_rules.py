"""The promises that every placement keeps, checked from the job file and the inventories alone."""

from collections import Counter, defaultdict
from functools import cache
from itertools import combinations
from math import prod
from operator import itemgetter

from spanloom_gateway.core.queries.jobs import workers_of

_MEGATRON_ORDER = ("tensor", "context", "expert", "data", "pipeline")


def check_placement(where, spec, placement):
    workers = workers_of(placement)
    sites = _sites(where)
    ranks = [(worker.cluster, worker.node, gpu) for worker in workers for gpu in worker.gpus or [None]]
    assert len(ranks) == (spec.gpus or spec.workers or 1)
    assert not spec.gpus or len(set(ranks)) == len(ranks)
    assert {len(worker.gpus) for worker in workers} == {spec.gpus_per_worker or len(workers[0].gpus)}
    for worker in workers:
        inventory, group = sites[worker.cluster, worker.node]
        _check_worker(spec, placement.model, worker, inventory.profiles[group.profile])
    assert bounds_check(where, spec)(ranks)
    if spec.spine_gbps or not spec.model:
        _check_spine(spec.spine_gbps or where.config.policy.default_spine_gbps, placement)
    else:
        _check_spine(placement.spine_gbps, placement)


def bounds_check(where, spec):
    """Returns a function that says whether ranks, each a cluster, a node and a GPU, keep the job's bounds."""
    sites, ranks = _sites(where), range(spec.gpus or spec.workers or 1)
    bounds = [*spec.groups_within.items(), *([("tensor", "island")] if spec.gpus else [])]
    groups = [(level, group) for dimension, level in bounds for group in groups_of(spec, ranks, dimension)]
    groups = [(spec.within or "region", ranks), *groups]

    @cache
    def is_in_one(level, members):
        return len({_domain(*sites[rank[:2]], level, rank) for rank in members}) == 1

    groups = [(level, itemgetter(*group)) for level, group in groups if level != "region" and len(group) > 1]
    return lambda placed: all(is_in_one(level, members_of(placed)) for level, members_of in groups)


def groups_of(spec, ranks, dimension):
    """Returns the groups of one dimension. A rank has a digit for each, the first of `order` lowest."""
    shape = spec.parallelism
    sizes = {name: getattr(shape, name) for name in ("tensor", "context", "expert", "pipeline")}
    sizes["data"] = len(ranks) // prod(sizes.values())
    order = [*shape.order, *(name for name in _MEGATRON_ORDER if name not in shape.order)]
    stride = prod(sizes[name] for name in order[: order.index(dimension)])
    groups = defaultdict(list)
    for number, rank in enumerate(ranks):
        groups[number % stride, number // (stride * sizes[dimension])].append(rank)
    return list(groups.values())


def _sites(where):
    return {
        (cluster, name): (hardware.inventory, group)
        for cluster, hardware in where.hardware.items()
        for group in hardware.inventory.groups
        for name in group.names
    }


def _check_worker(spec, model, worker, profile):
    assert len(worker.nics) * profile.nic_gbps >= spec.per_worker.rdma_gbps
    if spec.gpus:
        wanted = spec.accelerator
        assert profile.model == model
        assert model in (wanted.models or [model])
        assert wanted.vendor in (None, profile.vendor)
        assert profile.hbm_gib >= wanted.min_hbm_gib
        assert max(worker.gpus) < profile.wiring.gpus
        assert set(worker.numa) == {profile.wiring.numa[gpu] for gpu in worker.gpus}


def _domain(inventory, group, level, rank):
    cluster, node, gpu = rank
    if level == "island" and gpu is not None:
        islands = inventory.profiles[group.profile].wiring.islands
        inside = next((island for island in islands if gpu in island), gpu if islands else None)
        return cluster, group.nvlink_domain or (node, inside)
    implied = {"region": (), "cluster": cluster, "node": (cluster, node), "island": (cluster, node)}
    return implied[level] if level in implied else (cluster, group.path[: inventory.levels.index(level) + 1])


def _check_spine(gbps, placement):
    """Checks that the job holds enough bandwidth across every cut that has workers on both sides."""
    used = {part.cluster for part in placement.parts}
    assert bool(placement.spine) == (len(used) > 1)
    assert max(Counter(hold.between for hold in placement.spine).values(), default=1) == 1
    touched = sorted(used.union(*(hold.between for hold in placement.spine)))
    for size in range(1, len(touched)):
        for side in map(set, combinations(touched, size)):
            if used & side and used - side:
                across = [hold for hold in placement.spine if len(side.intersection(hold.between)) == 1]
                assert sum(hold.gbps for hold in across) >= gbps
