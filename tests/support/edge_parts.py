"""Small clusters and assignments for the edge's tests."""

from spanloom_schemas.log.gang import AttemptId, Devices, PlacedPart
from spanloom_schemas.spec.hardware import Inventory, NodeGroup, Profile, Wiring
from spanloom_schemas.wire.assignments import Assignments, Gang, Part

INVENTORY = Inventory(
    levels=(),
    profiles={"green": Profile(Wiring(8), "nvidia", "H100"), "red": Profile(Wiring(8), "amd", "MI300X")},
    groups=(NodeGroup(("n0", "n1", "n2", "n3"), "green"), NodeGroup(("m0",), "red")),
)


def attempt(job, number=1):
    return AttemptId(job, 1, number)


def gang(nodes=("n0",), gpus=(0, 1), first_worker=0, **fields):
    workers = list(range(first_worker, first_worker + len(nodes)))
    placed = PlacedPart("a", workers, list(nodes), [0] * len(nodes))
    defaults = {"workers": workers[-1] + 1, "sizes": {}, "devices": [Devices(tuple(gpus))]}
    return Gang(name="train", tenant="default", placed=placed, **defaults | fields)


def part(job, step, of=None, number=1, **fields):
    return Part(attempt(job, number), step, of or gang(), **fields)


def whole(version, *parts, log_id="log", incarnation=1, **fields):
    return Assignments(log_id, incarnation, version, None, list(parts), **fields)


def delta(since, version, *parts, log_id="log", **fields):
    return Assignments(log_id, 1, version, since, list(parts), **fields)
