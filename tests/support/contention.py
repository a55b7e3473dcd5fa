"""Seeded days on which tenants of every kind want more than a small region has."""

import random
from functools import partial

from msgspec.structs import replace

from spanloom.files.region import leaf_paths
from spanloom_gateway.core.commands import Cancel, Change, Configure, Drain, RefusedError, Submit
from spanloom_schemas.log.observations import HealthChanged, NodesRestricted, Restriction, SpineReported
from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import CLASSES, Policy, Tenant
from tests.support.regions import ACTOR, entry, rack, region

LAST_INPUT_S = 2000
MAX_GRACE_S = 40


def random_shape(rng, depth=3):
    """Returns a tree as nested lists, in which a leaf is an empty one."""
    return [
        random_shape(rng, depth - 1) if depth > 1 and rng.random() < 0.35 else []
        for _ in range(rng.randint(1, 3) + (depth == 3))
    ]


def random_tenants(rng, shape, pool):
    """Returns tenants whose floors come out of `pool`, so that children never exceed their parent."""
    tenants, left = [], dict(pool)
    for at, below in enumerate(shape):
        floor = {}
        if rng.random() < 0.6:
            floor = {key: rng.randint(0, limit // 4) * 4 for key, limit in left.items() if rng.random() < 0.6}
        if "gpus" in floor:
            floor["gpus"] = max(floor["gpus"], sum(floor[key] for key in floor if key.startswith("gpus/")))
        floor = {key: min(amount, left[key]) for key, amount in floor.items()}
        left = {key: limit - floor.get(key, 0) for key, limit in left.items()}
        ceiling = {}
        if rng.random() < 0.2:
            key = rng.choice(["gpus", "gpus", "gpus", "gpus/H100", "cpus", "spine_gbps"])
            ceiling[key] = floor.get(key, 0) + rng.choice([8, 16, 24]) * (1 if "gpus" in key else 8)
        children = random_tenants(rng, below, floor)
        tenants.append(
            Tenant(f"t{at}", rng.choice([1, 1, 2, 3, 0.5]), floor, ceiling, CLASSES, None, children)
        )
    return tuple(tenants)


def random_policy(rng):
    return Policy(
        min_run_s=rng.choice([0, 100, 600]),
        most_grace_s=MAX_GRACE_S,
        half_life_s=rng.choice([None, None, 500]),
        grow_after_s=rng.choice([0, 200]),
        defrag_gpus_per_hour=rng.choice([0, 8, 64]),
        throttled_for_s=rng.choice([0, 100]),
        repair_in_place=rng.random() < 0.8,
    )


def random_entry(rng, name, tenant):
    gpus = rng.choice([0, 1, 1, 2, 4, 4, 8, 8, 8, 16, 16, 24, 32])
    keys = {"tenant": tenant, "checkpoint_grace_s": rng.choice([0, 20, 60])}
    sometimes = {
        "job_class": rng.choice(CLASSES),
        "priority": rng.randint(-1, 2),
        "per_worker": {"cpus": rng.choice([4, 16, 40])},
        "within": rng.choice(["rack", "region", "region"]),
        "time_limit_s": rng.choice([300, 900]),
    }
    if gpus:
        sometimes["accelerator"] = {"models": [rng.choice(["H100", "H100", "L40S"])]}
        sometimes["preemptible"] = False
    else:
        keys |= {"workers": rng.randint(1, 3), "per_worker": {"cpus": rng.choice([8, 32])}}
    keys |= {key: value for key, value in sometimes.items() if rng.random() < 0.15}
    if gpus >= 4 and rng.random() < 0.3:
        keys["min_gpus"] = gpus // rng.choice([2, 4])
    if rng.random() < 0.5:
        keys["runs_s"] = rng.randrange(1, 1000)
    if rng.random() < 0.7:
        keys["checkpoint_s"] = rng.choice([0, 5, 30])
    elif "runs_s" in keys and gpus % 8:  # one that never ended would report for ever
        keys["checkpoint_every_s"] = 150
    return entry(name, gpus, at_s=rng.randrange(LAST_INPUT_S), **keys)


class Day:
    """A region, and its inputs until `LAST_INPUT_S`. Half of the jobs never finish."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        names = "abc"[: rng.randint(1, 3)]
        halls = {
            name: [rack(rng.randint(1, 2), rng.choice(["hgx", "hgx", "hgx", "pcie"])) for _ in range(2)]
            for name in names
        }
        self._shape = random_shape(rng)
        self._pool = {"gpus": 24 * len(names), "gpus/H100": 12 * len(names), "cpus": 64 * len(names)}
        self._pool = {key: limit for key, limit in self._pool.items() if key == "gpus" or rng.random() < 0.3}
        spine = {ends: rng.choice([100, 200]) for ends in ("ab", "bc") if ends[1] in names}
        self.region = region(spine, **halls, **self._random_rules())
        self.leaves = list(leaf_paths(self.region.config.tenants))
        self.entries = [
            random_entry(rng, f"j{at}", rng.choice(self.leaves)) for at in range(rng.randint(5, 35))
        ]

    def _random_rules(self):
        return {
            "tenants": random_tenants(self.rng, self._shape, self._pool),
            "policy": random_policy(self.rng),
        }

    def random_config(self):
        return replace(self.region.config, **self._random_rules())

    def set_on(self, world):
        for arrival in self.entries:
            world.workload.add(arrival.job.name, arrival)
            world.clock.at(arrival.at_s, partial(_ask, world, Submit(ACTOR, arrival.job.name, arrival.job)))
        for _ in range(self.rng.choice([0, 3, 10])):
            world.clock.at(self.rng.randrange(LAST_INPUT_S), self._random_disruption(world))

    def _random_disruption(self, world):
        rng = self.rng
        cluster = rng.choice(self.region.config.clusters)
        hardware = self.region.hardware[cluster]
        node = rng.choice(rng.choice(hardware.inventory.groups).names)
        job = rng.choice(self.entries).job.name
        health = rng.choice(["healthy", "throttled", "throttled", "faulty", "down"])
        links = tuple(
            SpineLink(link.peer, link.gbps, working_gbps=rng.choice([None, 0, 100]))
            for link in hardware.links
        )
        news = [
            HealthChanged(cluster, node, health, rng.choice([None, 0])),
            NodesRestricted(cluster, (Restriction(node, rng.choice([None, "cordoned"])),)),
            SpineReported(cluster, links),
        ]
        commands = [
            Configure(ACTOR, self.random_config()),
            Drain(ACTOR, cluster, rng.random() < 0.7, nodes=(node,)),
            Change(ACTOR, job, JobChange(priority=rng.randint(-1, 2))),
            Change(ACTOR, job, JobChange(suspended=rng.random() < 0.5)),
            Cancel(ACTOR, job),
        ]
        if rng.random() < 0.5:
            return partial(world.record, rng.choice([news[0], *news]))
        return partial(_ask, world, rng.choice([commands[0], *commands]))


def _ask(world, command):
    try:
        world.command(command)
    except RefusedError:  # a job that could never run, or a change to one that has ended
        return
