"""The regions and the mix of jobs that the measures share."""

import random

from spanloom_schemas.spec.region import Tenant
from tests.support.regions import PROFILES, rack, region

HALLS = "abcd"
TENANTS = ("t0", "t1", "t2", "t3")
GPUS_PER_NODE = 8

_NODES_PER_RACK = _RACKS_PER_BLOCK = 16
_JOBS_IN_1000 = {1: 300, 2: 100, 4: 100, 8: 250, 16: 80, 32: 40, 64: 50, 256: 50, 1024: 27, 4096: 3}


def ring(gpus, **config):
    """Four equal halls in a spine ring. `gpus` is a multiple of 512."""
    count = gpus // (len(HALLS) * _NODES_PER_RACK * GPUS_PER_NODE)
    racks = [rack(_NODES_PER_RACK, block=f"b{at // _RACKS_PER_BLOCK}") for at in range(count)]
    return region(dict.fromkeys(("ab", "bc", "cd", "da"), 51_200), **dict.fromkeys(HALLS, racks), **config)


def shared_ring(gpus):
    """The same, with four tenants whose floors add up to half of it."""
    return ring(gpus, tenants=tuple(Tenant(name, floor={"gpus": gpus // 8}) for name in TENANTS))


def sizes_up_to(gpus):
    """Each size as often as it comes in a thousand jobs."""
    return [size for size, count in _JOBS_IN_1000.items() if size <= gpus for _ in range(count)]


def shape_of(gpus):
    return {"parallelism": {"tensor": 8, "pipeline": 4}} if gpus >= 64 else {}


def jobs_filling(gpus, share):
    """Job files that take this share of each hall of `shared_ring(gpus)`."""
    rng, jobs = random.Random(1), []
    for hall in HALLS:
        left = round(share * gpus / len(HALLS))
        while left:
            size = rng.choice(sizes_up_to(left))
            keys = {"tenant": rng.choice(TENANTS), "clusters": [hall], **shape_of(size)}
            jobs.append({"name": f"j{len(jobs)}", "gpus": size, **keys})
            left -= size
    return jobs


class PeerHall:
    """One cluster of 1,280 nodes, in five blocks of eight racks, for Spanloom and a peer alike."""

    def __init__(self):
        self.region = region(a=[rack(32, block=f"b{at // 8}") for at in range(40)])
        self.racks = {group.path: group.names for group in self.region.hardware["a"].inventory.groups}
        self.paths = {name: path for path, names in self.racks.items() for name in names}
        rng = random.Random(1)
        scattered = [name for names in self.racks.values() for name in rng.sample(names, rng.randint(0, 28))]
        self.closed_nodes = {"empty": [], "fragmented": scattered}  # by case

    def spread(self, nodes, case, workers):
        """The racks and blocks of a placement, which must be a lawful one."""
        if len(set(nodes) - set(self.closed_nodes[case])) != workers:
            raise RuntimeError(f"{workers} whole free nodes were wanted, but these were chosen: {nodes}")
        paths = {self.paths[node] for node in nodes}
        return len(paths), len({block for block, _ in paths})


def region_file(where):
    """The file that describes a region of HGX nodes."""
    kind = PROFILES["hgx"]
    stated = ("vendor", "model", "gpu_cores", "hbm_gib", "cpus", "memory_gib", "nic_gbps")
    profile = {key: getattr(kind, key) for key in stated}
    profile |= {key: getattr(kind.wiring, key) for key in ("gpus", "islands", "numa")}
    profile["nics"] = [{"name": nic.name, "gpus": nic.gpus} for nic in kind.wiring.nics]
    tenants = [{"name": each.name, "floor": each.floor} for each in where.config.tenants]
    return {
        "region": where.config.name,
        "profiles": {"hgx": profile},
        "clusters": [_cluster(name, own.inventory) for name, own in where.hardware.items()],
        "spine": [
            {"between": [name, link.peer], "gbps": link.gbps}
            for name, own in where.hardware.items()
            for link in own.links
            if name < link.peer
        ],
        "tenants": tenants,
    }


def _cluster(name, inventory):
    nodes = [
        {"names": group.names, "profile": "hgx", "at": dict(zip(inventory.levels, group.path, strict=True))}
        for group in inventory.groups
    ]
    return {"name": name, "levels": inventory.levels, "nodes": nodes}
