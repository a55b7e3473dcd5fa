"""The edge's record of which GPUs are booked, so that a stale gateway cannot book one twice."""

from collections import defaultdict
from functools import lru_cache

from msgspec import Struct

from spanloom_schemas.errors import count
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE, Inventory
from spanloom_schemas.wire.assignments import Gang


class SliceScope(Struct, frozen=True, gc=False):
    """The slice that a part belongs to, if any, and whether the part is that slice itself."""

    slice: str | None
    is_slice: bool

    def may_overlap(self, other: "SliceScope") -> bool:
        """Returns whether two parts may share GPUs: a slice may with its jobs and its own next attempt."""
        return self.slice is not None and self.slice == other.slice and (self.is_slice or other.is_slice)


class Booking(Struct, frozen=True, gc=False):
    scope: SliceScope
    taken: list[tuple[str, int]]  # (node, mask of its GPUs)
    conflicts: dict[str, Reason]  # by node, where some GPU could not be booked

    def by_node(self) -> dict[str, int]:
        masks: dict[str, int] = {}
        for node, mask in self.taken:
            masks[node] = masks.get(node, 0) | mask
        return masks


class Ledger:
    def __init__(self, inventory: Inventory) -> None:
        self._taken: defaultdict[str, list[tuple[SliceScope, int]]] = defaultdict(list)  # masks, by node
        self.set_inventory(inventory)

    def set_inventory(self, inventory: Inventory) -> None:
        """Records which GPUs exist. Bookings stay, even on a node that leaves and comes back."""
        self._installed: dict[str, int] = {}
        for group in inventory.groups:
            gpus = inventory.profiles[group.profile].wiring.gpus
            self._installed.update(dict.fromkeys(group.names, (1 << gpus) - 1))

    def book(self, gang: Gang) -> Booking:
        """Books whichever of the gang's GPUs are free, and lists the conflicts for the rest."""
        masks = [_mask(devices.gpus) for devices in gang.devices]
        scope = SliceScope(gang.slice, gang.is_slice)
        taken, conflicts = [], {}
        for node, devices in zip(gang.placed.nodes, gang.placed.devices, strict=True):
            wanted, free, others = masks[devices], self._installed.get(node, 0), self._taken[node]
            for other, mask in others:
                if not scope.may_overlap(other):
                    free &= ~mask
            if node not in self._installed or wanted & ~free:
                conflicts[node] = self._conflict(node, wanted, free)
            if booked := free & wanted:
                others.append((scope, booked))
                taken.append((node, booked))
        return Booking(scope, taken, conflicts)

    def missing(self, gang: Gang) -> dict[str, Reason]:
        """Returns the conflicts that the gang would have in an empty cluster."""
        masks = [_mask(devices.gpus) for devices in gang.devices]
        return {
            node: self._conflict(node, masks[devices], 0)
            for node, devices in zip(gang.placed.nodes, gang.placed.devices, strict=True)
            if node not in self._installed or masks[devices] & ~self._installed[node]
        }

    def release(self, booking: Booking) -> None:
        for node, mask in booking.taken:
            self._taken[node].remove((booking.scope, mask))

    def _conflict(self, node: str, wanted: int, free: int) -> Reason:
        installed = self._installed.get(node)
        if installed is None:
            return Reason("unknown_node", f"the cluster has no node {node}")
        if wanted & ~installed:
            return Reason("unknown_gpu", f"node {node} has only {count(installed.bit_count(), 'GPU')}")
        gpu = (wanted & ~free).bit_length() - 1
        return Reason("gpu_taken", f"GPU {gpu} of node {node} is held by another worker")


@lru_cache(maxsize=1024)
def _mask(gpus: tuple[int, ...]) -> int:
    """Returns the GPUs as a bit mask. An impossible index sets a bit that no node has."""
    return sum({1 << (gpu if 0 <= gpu < MAX_GPUS_PER_NODE else MAX_GPUS_PER_NODE) for gpu in gpus})
