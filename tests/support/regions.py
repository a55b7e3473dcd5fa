"""Short ways to write hardware, regions and jobs, and a simulated world that keeps its events."""

import msgspec
from msgspec.structs import replace

from spanloom_gateway.core.commands import Submit
from spanloom_gateway.core.queries.jobs import job_record
from spanloom_schemas.spec.hardware import (
    ClusterHardware,
    Inventory,
    Nic,
    NodeGroup,
    Profile,
    SpineLink,
    Wiring,
)
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.region import Region, RegionConfig
from spanloom_schemas.spec.scenario import ScenarioJob
from spanloom_sim.world import World

ACTOR = "tester"


def profile(model, gpus, island=0, vendor="nvidia", hbm_gib=80):
    """Two sockets, 64 CPUs, 512 GiB, a 100 Gb/s NIC for each pair of GPUs, and islands of this size."""
    wiring = Wiring(
        gpus,
        islands=tuple(tuple(range(at, at + island)) for at in range(0, gpus, island)) if island else (),
        numa=tuple(2 * gpu // gpus for gpu in range(gpus)),
        nics=tuple(Nic(f"ib{at}", (2 * at, 2 * at + 1)) for at in range(gpus // 2)),
    )
    return Profile(wiring, vendor, model, 100, hbm_gib, 64, 512, 100)


PROFILES = {
    "hgx": profile("H100", 8, island=8),
    "half": profile("H100", 4, island=4),
    "pairs": profile("H100", 8, island=2),
    "pcie": profile("L40S", 4, hbm_gib=48),
    "amd": profile("MI300X", 8, island=8, vendor="amd", hbm_gib=192),
    "wide": profile("A100", 16, island=8),
    "tray": profile("GB200", 4, island=4),
    "cpu": Profile(Wiring(0), cpus=64, memory_gib=512),
}


def rack(nodes, kind="hgx", *, block="b0", nvlink=None):
    return nodes, kind, block, nvlink


def hall(name, *racks, levels=("block", "rack")):
    """Each rack is a `rack(...)` or a number of HGX nodes. Node 2 of rack 1 in hall `a` is `a1-2`."""
    groups = []
    for at, each in enumerate(racks):
        nodes, kind, block, nvlink = rack(each) if isinstance(each, int) else each
        path = tuple({"block": block, "rack": f"r{at}"}[level] for level in levels)
        groups.append(NodeGroup(tuple(f"{name}{at}-{node}" for node in range(nodes)), kind, path, nvlink))
    return Inventory(levels, {group.profile: PROFILES[group.profile] for group in groups}, tuple(groups))


def region(spine=None, **parts):
    """`region({"ab": 400}, a=[4, 4], b=[2], tenants=...)`: a hall's name is one letter, and lists racks."""
    halls = {name: parts.pop(name) for name in list(parts) if len(name) == 1}
    hardware = {
        name: ClusterHardware(
            racks if isinstance(racks, Inventory) else hall(name, *racks),
            tuple(
                SpineLink(ends.replace(name, ""), gbps)
                for ends, gbps in (spine or {}).items()
                if name in ends
            ),
        )
        for name, racks in halls.items()
    }
    return Region(RegionConfig("test", tuple(halls), **parts), hardware)


def without_node(inventory, node):
    groups = (replace(each, names=tuple(n for n in each.names if n != node)) for each in inventory.groups)
    return replace(inventory, groups=tuple(groups))


def job(name, gpus, **keys):
    """The keys of a job file, with `job_class` for `class`."""
    keys = {"class" if key == "job_class" else key: value for key, value in keys.items()}
    return msgspec.convert({"name": name, "gpus": gpus, **keys}, JobSpec)


def entry(name, gpus, **keys):
    """A job of a scenario: the keys of `job`, and those that time it."""
    timing = {key: keys.pop(key) for key in ScenarioJob.__struct_fields__ if key in keys}
    return ScenarioJob(job(name, gpus, **keys), **timing)


class RecordedWorld(World):
    """The simulator's world, whose edges answer by themselves. A job's name is its id."""

    def __init__(self, where):
        self.events = []
        super().__init__(where)

    def record(self, event):
        self.events.append(event)
        super().record(event)

    def submit(self, name, gpus, **keys):
        """Submits now, lets everything settle, and gives the job's record."""
        arrival = entry(name, gpus, **keys)
        self.workload.add(name, arrival)
        self.command(Submit(ACTOR, name, arrival.job))
        self.run_until(self.clock.now_s)
        return self.job(name)

    def place(self, name, gpus, **keys):
        """Submits a job that must start at once, and gives its run."""
        record = self.submit(name, gpus, **keys)
        assert record.state == "running", record.reason
        return record.runs[0]

    def job(self, name):
        return job_record(self.state, name)
