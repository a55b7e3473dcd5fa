"""Seeded regions that mix every kind of hardware, and seeded jobs of awkward shapes."""

from itertools import combinations

from msgspec.structs import replace

from spanloom_gateway.core.demand import DIMENSIONS
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.spec.job import Model
from tests.support.fabrics import with_network
from tests.support.regions import PROFILES, hall, job, rack, region


def random_hall(rng, name):
    levels = rng.choice([("block", "rack"), ("block", "rack"), ("rack",), ()])
    kinds = rng.sample(sorted(PROFILES), rng.randint(1, 3)) + ["hgx"] * rng.randint(0, 2)
    across_racks = rng.random() < 0.5
    racks = []
    for at in range(rng.randint(1, 6)):
        kind, block = rng.choice(kinds), f"b{rng.randrange(2)}"
        nvlink = f"nvl-{block if across_racks else at}" if kind == "tray" else None
        racks.append(rack(rng.randint(1, 5), kind, block=block, nvlink=nvlink))
    inventory = hall(name, *racks, levels=levels)
    if not across_racks and "rack" in levels:  # some racks then hold several kinds of node
        groups = [
            replace(group, path=rng.choice(inventory.groups).path) if rng.random() < 0.3 else group
            for group in inventory.groups
        ]
        inventory = replace(inventory, groups=tuple(groups))
    return inventory


def random_region(rng, gbps=(0, 100, 150, 400), **config):
    """Each pair of halls has a link of one of these rates, where 0 means none."""
    names = "abcdef"[: rng.choice([1, 2, 3, 3, 4, 6])]
    spine = {one + other: rate for one, other in combinations(names, 2) if (rate := rng.choice(gbps))}
    return region(spine, **{name: random_hall(rng, name) for name in names}, **config)


def random_job(rng, name, where, **keys):
    levels = sorted({level for each in where.hardware.values() for level in each.inventory.levels})
    bounds = ["island", "node", "cluster", "region", *levels, *levels]
    tensor, pipeline = rng.choice([1, 1, 1, 2, 2, 3, 4, 8, 16]), rng.choice([1, 1, 1, 2, 3, 4])
    ranks = tensor * pipeline * rng.choice([1, 1, 2, 3, 4, 5, 7, 8, 12])
    sometimes = {
        "gpus_per_worker": rng.choice([size for size in range(1, 17) if ranks % size == 0]),
        "per_worker": {"cpus": rng.choice([0, 0.5, 8, 40]), "rdma_gbps": rng.choice([0, 0, 50, 150])},
        "within": rng.choice([*bounds, "region", "region", "region"]),
        "groups_within": {
            dimension: rng.choice(bounds)
            for dimension in rng.sample(["tensor", "data", "pipeline"], rng.randint(1, 2))
        },
        "spine_gbps": rng.choice([0.5, 50, 150]),
    }
    keys |= {key: value for key, value in sometimes.items() if rng.random() < 0.4}
    keys["parallelism"] = {"tensor": tensor, "pipeline": pipeline}
    if rng.random() < 0.1:
        keys.pop("gpus_per_worker", None)
        return job(name, 0, workers=ranks, **keys)
    if rng.random() < 0.1:
        keys["accelerator"] = rng.choice([{"vendor": "amd"}, {"models": ["H100"]}, {"min_hbm_gib": 60}])
    return job(name, ranks, **keys)


def random_health(rng, where):
    cluster = rng.choice(where.config.clusters)
    node = rng.choice(rng.choice(where.hardware[cluster].inventory.groups).names)
    health = rng.choice(["healthy", "healthy", "throttled", "faulty", "down"])
    return HealthChanged(cluster, node, health, rng.choice([None, rng.randrange(17)]))


def random_network(rng, inventory):
    levels, nodes = inventory.levels, sum(len(group.names) for group in inventory.groups)
    side = rng.choice([side for side in range(1, nodes + 1) if nodes % side == 0])
    choices = [{}, {"sharp": True}, {"torus": {"shape": (side, nodes // side), "link_gbps": 100}}]
    if levels:
        choices += [
            {"oversubscription": dict.fromkeys(levels, 3)},
            {"rails": rng.choice(levels), "oversubscription": dict.fromkeys(levels, 3)},
            {"dragonfly": {"link_gbps": 100}},
        ]
    return with_network(inventory, **keys) if (keys := rng.choice(choices)) else inventory


def random_training_job(rng, name, where):
    """A random job whose data dimension is partly context and expert, in any order, mostly with a model."""
    spec = random_job(rng, name, where)
    shape, ranks = spec.parallelism, spec.gpus or spec.workers
    data = ranks // (shape.tensor * shape.pipeline)
    context = rng.choice([size for size in (1, 2, 3) if data % size == 0])
    expert = rng.choice([size for size in (1, 2, 4) if data // context % size == 0])
    order = tuple(rng.sample(DIMENSIONS, len(DIMENSIONS))) if rng.random() < 0.5 else ()
    return replace(
        spec,
        parallelism=replace(shape, context=context, expert=expert, order=order),
        model=Model(10**9, zero=rng.randrange(4), step_s=600) if rng.random() < 0.7 else None,
        local_nics=bool(spec.gpus) and rng.random() < 0.2,
    )
