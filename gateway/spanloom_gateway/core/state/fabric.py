"""Optical circuits and RDMA partitions: what gangs need, what is asked for, and what the driver confirmed."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from spanloom_gateway.core.state.job import Attempt, Phase
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.fabric import Circuit, FabricFailed, Partition, PartitionMembers
from spanloom_schemas.log.saved_state import SavedFabric

_Members = tuple[PartitionMembers, ...]
_NodeKey = tuple[str, str]  # a cluster and one of its nodes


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
        self.steady: dict[str, tuple[_Members, int]] = {}
        # The attempts of slices, and those on switched links, with whether each `is_live`.
        self.users: dict[Attempt, bool] = {}
        self.changes = 0  # counts the changes to any of the above

    def key_of(self, slice_id: str) -> int | None:
        return self.partitions[slice_id][0].key if slice_id in self.partitions else None

    def working_members(self, slice_id: str) -> _Members:
        members, since = self._last_working(slice_id)
        return members if since <= self.confirmed else ()

    def set_partition(self, partition: Partition, version: int) -> None:
        if partition.slice in self.partitions:
            members, since = self._last_working(partition.slice)
            self.steady[partition.slice] = (_common_members(members, partition.members), since)
        self.partitions[partition.slice] = (partition, version)

    def remove_partition(self, slice_id: str) -> None:
        del self.partitions[slice_id]
        self.steady.pop(slice_id, None)

    def _last_working(self, slice_id: str) -> tuple[_Members, int]:
        partition, since = self.partitions[slice_id]
        newest = (partition.members, since)
        return newest if since <= self.confirmed else self.steady.get(slice_id, newest)

    def working_circuits(self) -> Counter[tuple[str, str]]:
        return Counter(circuit.between for circuit, since in self.circuits.items() if since <= self.confirmed)

    def is_used_by(self, attempt: Attempt) -> bool:
        """Whether the attempt needs circuits or a partition, or keeps those that it has."""
        job = attempt.job
        if not (self.is_configured and attempt.footprint.nodes):
            return False
        if attempt.phase is Phase.ABORTED and not job.kind.hosted_by(attempt):  # it never sent anything
            return False
        if job.membership.slice:  # its slice has waited for the fabric, unless a restore has undone that
            return attempt.phase is Phase.HOLDING and self.confirmed == 0 < self.version
        return has_partition(attempt) or bool(switched_links(attempt))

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
        self.users = {attempt: is_live(attempt) for attempt in attempts if self.is_used_by(attempt)}


def is_live(attempt: Attempt) -> bool:
    """Whether the attempt gets what it needs. Other users only keep as much as is there already."""
    return attempt.phase not in (Phase.CLAIMED, Phase.ABORTED)


def has_partition(attempt: Attempt) -> bool:
    """Whether the attempt gets an RDMA partition of its own, where the region has keys."""
    return attempt.job.spec.kind == "slice"


def switched_links(attempt: Attempt) -> list[Link]:
    return [link for link in attempt.footprint.links.mbps if link.switch]


def circuits_needed(attempts: Iterable[Attempt]) -> Counter[tuple[str, str]]:
    """Counts circuits by the link's ends. Two attempts of one job, as in a resize, carry the same traffic."""
    mbps: dict[Link, dict[str, int]] = defaultdict(dict)
    for attempt in attempts:
        for link in switched_links(attempt):
            by_job, job = mbps[link], attempt.job.id
            by_job[job] = max(by_job.get(job, 0), attempt.footprint.links.mbps[link])
    return Counter({link.between: link.circuits_for(sum(by_job.values())) for link, by_job in mbps.items()})


def members_needed(live: Iterable[Attempt], others: Iterable[Attempt], before: _Members) -> _Members:
    """Returns all the NICs of the live attempts, and those of the others that were members before."""
    needed, admitted = _nics_used(live), _nics_admitted(before)
    for node, nics in _nics_used(others).items():
        if node in admitted:
            needed[node] |= nics.intersection(admitted[node])
    return _as_members(needed)


def is_among(attempt: Attempt, members: Iterable[PartitionMembers]) -> bool:
    """Whether every NIC of the attempt is one of a partition's members."""
    admitted = _nics_admitted(members)
    return all(
        node in admitted and nics.issubset(admitted[node]) for node, nics in _nics_used([attempt]).items()
    )


def _common_members(one: _Members, other: _Members) -> _Members:
    first, second = _nics_admitted(one), _nics_admitted(other)
    return _as_members({node: {*first[node]} & {*second[node]} for node in first.keys() & second.keys()})


def _as_members(needed: dict[_NodeKey, set[str]]) -> _Members:
    alike: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for (cluster, node), nics in sorted(needed.items()):
        alike[cluster, tuple(sorted(nics))].append(node)
    return tuple(PartitionMembers(*shared, tuple(nodes)) for shared, nodes in alike.items())


def _nics_admitted(members: Iterable[PartitionMembers]) -> dict[_NodeKey, tuple[str, ...]]:
    return {(group.cluster, node): group.nics for group in members for node in group.nodes}


def _nics_used(attempts: Iterable[Attempt]) -> dict[_NodeKey, set[str]]:
    nics: dict[_NodeKey, set[str]] = defaultdict(set)
    for placement in (attempt.placement for attempt in attempts):
        for part in placement.parts:
            for node, at in zip(part.nodes, part.devices, strict=True):
                nics[part.cluster, node].update(placement.devices[at].nics)
    return nics
