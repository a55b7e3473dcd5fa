"""A gang's attempts and placements, as the gateway and the edges both refer to them."""

from typing import Literal

from spanloom_schemas.values import Amount, Message

EndedBy = Literal[
    "finished", "failed", "cancelled", "preempted", "resized", "migrated", "fault", "time_limit"
]


class AttemptId(Message, frozen=True, order=True, cache_hash=True):
    """Identifies one attempt to start a job. A restored log reuses numbers, hence the incarnation."""

    job: str
    incarnation: int
    number: int


class Devices(Message, frozen=True, cache_hash=True):
    """What one worker is pinned to on its node."""

    gpus: tuple[int, ...] = ()
    nics: tuple[str, ...] = ()
    numa: tuple[int, ...] = ()
    cpus: str = ""  # a Linux CPU list; empty if the wiring does not say


class PlacedPart(Message, frozen=True):
    """One cluster's share of a gang, as three columns with a row for each worker."""

    cluster: str
    workers: list[int]  # indices in the gang, ascending
    nodes: list[str]
    devices: list[int]  # indices into `Placement.devices`


class SpineHold(Message, frozen=True):
    between: tuple[str, str]
    gbps: Amount


class Placement(Message, frozen=True):
    model: str  # empty for a job with no GPUs
    devices: list[Devices]  # each distinct set once: most gangs have just one
    parts: list[PlacedPart]
    spine: tuple[SpineHold, ...] = ()
    spine_gbps: Amount = 0  # between neighbouring parts; a link that several pairs cross holds more
    sole_tenant: str = ""  # of an exclusive gang: no other tenant may use its nodes

    @property
    def gpus(self) -> int:
        sizes = [len(devices.gpus) for devices in self.devices]
        return sum(sum(map(sizes.__getitem__, part.devices)) for part in self.parts)


class Place(Message, frozen=True):
    """Where a reservation's holder is to run."""

    nodes: dict[str, tuple[str, ...] | None]  # by cluster; None: all of its nodes
    start_by_s: float | None = None  # if time limits tell when they will be free

    def overlaps(self, placement: Placement) -> bool:
        for part in placement.parts:
            names = self.nodes.get(part.cluster, ())
            if names is None or not set(names).isdisjoint(part.nodes):
                return True
        return False


class Rendezvous(Message, frozen=True):
    """Where the other workers reach worker 0."""

    address: str
    port: int
