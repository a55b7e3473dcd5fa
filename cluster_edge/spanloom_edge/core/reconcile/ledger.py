"""The edge's own account of which GPUs are taken, so that a stale gateway cannot book one twice."""

from collections import defaultdict
from functools import lru_cache

from msgspec import Struct

from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE, Inventory
from spanloom_schemas.wire.assignments import Gang


class Nesting(Struct, frozen=True, gc=False):
    """Where a part stands among slices."""

    slice: str | None
    is_slice: bool

    def may_overlap(self, other: "Nesting") -> bool:
        """A slice overlaps its jobs, and its own next attempt. Its jobs do not overlap each other."""
        return self.slice is not None and self.slice == other.slice and (self.is_slice or other.is_slice)


class Booking(Struct, frozen=True, gc=False):
    nesting: Nesting
    taken: list[tuple[str, int]]  # (node, mask of its GPUs)
    faults: dict[str, Reason]  # by node, for each that could not give all that was asked

    def by_node(self) -> dict[str, int]:
        masks: dict[str, int] = {}
        for node, mask in self.taken:
            masks[node] = masks.get(node, 0) | mask
        return masks


class Ledger:
    def __init__(self, inventory: Inventory) -> None:
        self._taken: defaultdict[str, list[tuple[Nesting, int]]] = defaultdict(list)  # each worker's, by node
        self.install(inventory)

    def install(self, inventory: Inventory) -> None:
        """What is taken stays taken, even on a node that leaves the inventory and comes back."""
        self._installed: dict[str, int] = {}
        for group in inventory.groups:
            gpus = inventory.profiles[group.profile].wiring.gpus
            self._installed.update(dict.fromkeys(group.names, (1 << gpus) - 1))

    def book(self, gang: Gang) -> Booking:
        """Takes as much of the gang's share as is free. To have all or nothing, release a faulty booking."""
        masks = [_mask(devices.gpus) for devices in gang.devices]
        nesting = Nesting(gang.slice, gang.is_slice)
        taken, faults = [], {}
        for node, devices in zip(gang.placed.nodes, gang.placed.devices, strict=True):
            wanted, free = masks[devices], self._free(node, nesting)
            if node not in self._installed or wanted & ~free:
                faults[node] = self._fault(node, wanted, free)
            if free & wanted:
                self._taken[node].append((nesting, free & wanted))
                taken.append((node, free & wanted))
        return Booking(nesting, taken, faults)

    def release(self, booking: Booking) -> None:
        for node, mask in booking.taken:
            self._taken[node].remove((booking.nesting, mask))

    def _free(self, node: str, nesting: Nesting) -> int:
        free = self._installed.get(node, 0)
        for other, mask in self._taken.get(node, ()):
            if not nesting.may_overlap(other):
                free &= ~mask
        return free

    def _fault(self, node: str, wanted: int, free: int) -> Reason:
        installed = self._installed.get(node)
        if installed is None:
            return Reason("unknown_node", f"the cluster has no node {node}")
        if wanted & ~installed:
            return Reason("unknown_gpu", f"node {node} has only {installed.bit_count()} GPUs")
        gpu = (wanted & ~free).bit_length() - 1
        return Reason("gpu_taken", f"GPU {gpu} of node {node} is held by another worker")


@lru_cache(maxsize=1024)
def _mask(gpus: tuple[int, ...]) -> int:
    """An index that no node could have becomes the one bit that no node has."""
    return sum({1 << (gpu if 0 <= gpu < MAX_GPUS_PER_NODE else MAX_GPUS_PER_NODE) for gpu in gpus})
