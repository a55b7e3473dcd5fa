"""Ties readings to a node's GPUs by UUID or PCI address, since a driver renumbers them when one is gone."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.core.health.readings import Device, Reading, Signal


class RollCall(Struct, frozen=True):
    present: list[Reading]  # each under its GPU's index in the inventory
    missing: set[Device]  # None: a GPU is missing, and nothing says which


class GpuRoster:
    """The identities of one node's GPUs, learnt from its readings."""

    def __init__(self, gpus: int) -> None:
        self._all = range(gpus)
        self._index_of: dict[str, int] = {}  # by UUID and by PCI address
        self._listed: dict[str, set[int]] = {}  # the GPUs that each source has ever identified

    def set_uuids(self, uuids: Sequence[str]) -> None:
        self._index_of.update(zip(uuids, self._all, strict=False))

    def find(self, reading: Reading) -> int | None:
        return self._index_of.get(reading.uuid or "", self._index_of.get(reading.bus or ""))

    def call(self, source: str, readings: Sequence[Reading]) -> RollCall:
        """Sorts out all that one read of a source says about the node's GPUs."""
        listing = [reading for reading in readings if Signal.MISSING not in reading.values]
        roll = self._call_listing(source, listing) if listing else RollCall([], set())
        for lost in (reading for reading in readings if Signal.MISSING in reading.values):
            index = self.find(lost)
            if index is not None or lost.device in self._all:
                roll.missing.add(lost.device if index is None else index)
            elif not roll.missing:
                roll.missing.add(None)
        return roll

    def _call_listing(self, source: str, listing: list[Reading]) -> RollCall:
        indices, listed, present = self._indices(listing), self._listed.setdefault(source, set()), []
        for reading, index in zip(listing, indices, strict=True):
            if isinstance(index, int) and index in self._all:
                present.append(reading if reading.device == index else replace(reading, device=index))
                for identity in filter(None, (reading.uuid, reading.bus)):
                    self._index_of[identity] = index
                    listed.add(index)
        # Real tools give every GPU's UUID. Without those, the source may be meant to cover only some GPUs.
        is_whole = all(reading.uuid for reading in listing)
        return RollCall(present, {*(self._all if is_whole else listed)}.difference(indices))

    def _indices(self, listing: list[Reading]) -> Sequence[Device]:
        """Returns each reading's GPU. GPUs that were never seen together keep the driver's numbers."""
        gpus, buses = len(self._all), sorted(filter(None, {reading.bus for reading in listing}))
        if len(listing) == len(buses) == gpus:  # the inventory's order, and a worker's, is that of the bus
            return [buses.index(reading.bus or "") for reading in listing]
        known = list(map(self.find, listing))
        if len(set(known) - {None}) == min(len(listing), gpus):
            return known
        return [reading.device for reading in listing]
