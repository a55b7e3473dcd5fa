"""Splits a cluster's hardware report into observations that each fit a message."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from spanloom_schemas.log.observations import InventoryReported, Observation, SpineReported
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory, NodeGroup, Profile

# A chunk is closed only once it is over this, so it may hold twice as much, and a profile.
_CHUNK_BYTES = MAX_MESSAGE_BYTES // 4


def report_hardware(cluster: str, hardware: ClusterHardware) -> list[Observation]:
    """Returns the inventory's chunks, then the spine report. Each chunk has its own groups' profiles."""
    chunks = list(_chunks(hardware.inventory))
    reports = (InventoryReported(cluster, chunk, index, len(chunks)) for index, chunk in enumerate(chunks))
    return [*reports, SpineReported(cluster, hardware.links)]


def _chunks(inventory: Inventory) -> Iterator[Inventory]:
    groups: list[NodeGroup] = []
    profiles: dict[str, Profile] = {}
    size = 0
    for group in inventory.groups:
        for piece, piece_size in _pieces(group):
            if size > _CHUNK_BYTES:
                yield replace(inventory, profiles=profiles, groups=tuple(groups))
                groups, profiles, size = [], {}, 0
            if group.profile not in profiles:
                profiles[group.profile] = inventory.profiles[group.profile]
                size += len(msgspec.json.encode({group.profile: profiles[group.profile]}))
            groups.append(piece)
            size += piece_size
    yield replace(inventory, profiles=profiles, groups=tuple(groups))


def _pieces(group: NodeGroup) -> Iterator[tuple[NodeGroup, int]]:
    """Halves the group until each piece fits a chunk. Yields each piece with its size in bytes."""
    size, half = len(msgspec.json.encode(group)), len(group.names) // 2
    if size <= _CHUNK_BYTES or not half:
        yield group, size
    else:
        yield from _pieces(replace(group, names=group.names[:half]))
        yield from _pieces(replace(group, names=group.names[half:]))
