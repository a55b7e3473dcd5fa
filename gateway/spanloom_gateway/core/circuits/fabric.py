"""What the log wants of the fabric, and how much of that the driver has confirmed."""

from collections import Counter
from collections.abc import Iterable

from spanloom_gateway.core.circuits.needs import members_in_both, switched_links
from spanloom_gateway.core.job import Attempt, Phase
from spanloom_schemas.log.fabric import Circuit, FabricFailed, Partition, PartitionMembers
from spanloom_schemas.log.snapshot import SavedFabric


class Fabric:
    def __init__(self) -> None:
        self.is_configured = False  # the region has switches or partition keys
        self.version = 0
        self.confirmed = 0
        self.failure: FabricFailed | None = None
        # Each with the version that made it as it is. It works once that version is confirmed.
        self.circuits: dict[Circuit, int] = {}
        self.partitions: dict[str, tuple[Partition, int]] = {}  # by slice
        # By slice: the members that every version has listed, from a confirmed one on.
        self.steady: dict[str, tuple[tuple[PartitionMembers, ...], int]] = {}
        # The attempts of slices, and those on switched links, with whether each `is_live`.
        self.users: dict[Attempt, bool] = {}
        self.is_planned = False  # a note of the rounds: the users have all that they need, and no more

    def key_of(self, slice_id: str) -> int | None:
        return self.partitions[slice_id][0].key if slice_id in self.partitions else None

    def working_members(self, slice_id: str) -> tuple[PartitionMembers, ...]:
        members, since = self._last_working(slice_id)
        return members if since <= self.confirmed else ()

    def set_partition(self, partition: Partition, version: int) -> None:
        if partition.slice in self.partitions:
            members, since = self._last_working(partition.slice)
            self.steady[partition.slice] = (members_in_both(members, partition.members), since)
        self.partitions[partition.slice] = (partition, version)

    def remove_partition(self, slice_id: str) -> None:
        del self.partitions[slice_id]
        self.steady.pop(slice_id, None)

    def _last_working(self, slice_id: str) -> tuple[tuple[PartitionMembers, ...], int]:
        partition, since = self.partitions[slice_id]
        newest = (partition.members, since)
        return newest if since <= self.confirmed else self.steady.get(slice_id, newest)

    def working_circuits(self) -> Counter[tuple[str, str]]:
        return Counter(circuit.between for circuit, since in self.circuits.items() if since <= self.confirmed)

    def is_used_by(self, attempt: Attempt) -> bool:
        """An aborted attempt never sent anything, unless it is a slice's and has jobs on it."""
        if not (self.is_configured and attempt.footprint.nodes):
            return False
        if attempt.phase is Phase.ABORTED and not attempt.bears_jobs:
            return False
        if attempt.job.in_slice is not None:  # its slice has waited for it, unless a restore has undone that
            return attempt.phase is Phase.HOLDING and self.confirmed == 0 < self.version
        return attempt.job.as_slice is not None or bool(switched_links(attempt))

    def live_users(self) -> list[Attempt]:
        return [attempt for attempt, live in self.users.items() if live]

    def save(self) -> SavedFabric:
        circuits, partitions = list(self.circuits.items()), list(self.partitions.values())
        return SavedFabric(self.version, self.confirmed, self.failure, circuits, partitions, self.steady)

    def restore(self, saved: SavedFabric, attempts: Iterable[Attempt]) -> None:
        self.version, self.confirmed, self.failure = saved.version, saved.confirmed, saved.failure
        self.circuits = dict(saved.circuits)
        self.partitions = {partition.slice: (partition, since) for partition, since in saved.partitions}
        self.steady = dict(saved.steady)
        self.users = {each: is_live(each) for each in attempts if self.is_used_by(each)}


def is_live(attempt: Attempt) -> bool:
    """Whether it gets what it needs. The other users only keep as much of that as is there already."""
    return attempt.phase not in (Phase.CLAIMED, Phase.ABORTED)
