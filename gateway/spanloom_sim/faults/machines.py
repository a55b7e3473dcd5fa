"""What really runs, whatever any book says. The checkers judge by this."""

from collections import defaultdict

from msgspec import Struct

from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import PartOutcome
from spanloom_schemas.wire.assignments import Gang, Part

PartKey = tuple[AttemptId, str]
Gpus = frozenset[tuple[str, int]]  # (node, GPU)


def gpus_of(gang: Gang) -> Gpus:
    seats = zip(gang.placed.nodes, gang.placed.devices, strict=True)
    return frozenset((node, gpu) for node, at in seats for gpu in gang.devices[at].gpus)


class Workers(Struct, frozen=True):
    """One part's processes. A slice's own part has none, and only holds its GPUs."""

    gang: Gang
    gpus: Gpus
    position: Position  # of the log that asked for them


class Machines:
    def __init__(self) -> None:
        self.running: dict[PartKey, Workers] = {}
        self.starts: list[PartKey] = []
        self.ended: dict[PartKey, tuple[Workers, PartOutcome]] = {}
        # Risks that were taken: a cluster declared lost, or `lost_after_s` with no edge to keep to it.
        self.written_off: set[PartKey] = set()
        self.slice_gpus: defaultdict[str, set[Gpus]] = defaultdict(set)  # all that edges have held for each

    def start(self, part: Part, position: Position) -> None:
        key = part.attempt, part.gang.placed.cluster
        self.running[key] = Workers(part.gang, gpus_of(part.gang), position)
        if not part.gang.is_slice:
            self.starts.append(key)

    def end(self, key: PartKey, outcome: PartOutcome) -> None:
        if workers := self.running.pop(key, None):
            self.ended[key] = workers, outcome

    def of_cluster(self, cluster: str) -> dict[AttemptId, Workers]:
        return {attempt: workers for (attempt, home), workers in self.running.items() if home == cluster}

    def accounted_for(self) -> dict[PartKey, Workers]:
        return {key: workers for key, workers in self.running.items() if key not in self.written_off}
