"""Keeps the load on the region's links in step with the gangs that are booked."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Protocol


class LinkLoad(Protocol):
    """What one gang puts on some links."""

    def add(self, times: int) -> None: ...


class Sender:
    """A gang's traffic. Its load follows from its placement and the hardware alone."""

    __slots__ = ("_bookings", "_region", "clusters", "is_applied", "loads", "measure", "spans")

    def __init__(
        self,
        region: "NetworkLoad",
        clusters: Collection[str],
        spans: bool,
        measure: Callable[[], list[LinkLoad]],
    ) -> None:
        self.clusters = clusters
        self.spans = spans
        self.measure = measure
        self.loads: list[LinkLoad] | None = None  # until it is measured
        self.is_applied = False
        self._region = region
        self._bookings = 0

    def book(self, times: int) -> None:
        self._bookings += times
        region = self._region
        for booked in (region.senders, region.spanning) if self.spans else (region.senders,):
            if self._bookings > 0:
                booked[self] = None
            else:
                booked.pop(self, None)
        if self.is_applied == (self._bookings > 0):
            region.changed.pop(self, None)
        else:
            region.changed[self] = None

    def apply(self, is_sending: bool) -> None:
        if is_sending != self.is_applied:
            if self.loads is None:
                self.loads = self.measure()
            for load in self.loads:
                load.add(1 if is_sending else -1)
            self.is_applied = is_sending


class NetworkLoad:
    """A booking only marks its gang, so the many that a search for victims tries and undoes cost nothing."""

    def __init__(self) -> None:
        self.senders: dict[Sender, None] = {}
        self.spanning: dict[Sender, None] = {}  # those that hold part of the spine
        self.changed: dict[Sender, None] = {}

    def refresh(self, max_gangs: int | None = None) -> None:
        """Brings the links' loads up to date. Call it before reading them."""
        for sender in [*islice(self.changed, max_gangs)] if self.changed else ():
            sender.apply(sender in self.senders)
            del self.changed[sender]

    def forget(self, senders: Iterable[Sender]) -> None:
        """Has these gangs measured again, because the hardware under them has changed."""
        for sender in senders:
            sender.apply(False)
            sender.loads = None
            self.changed[sender] = None

    @contextmanager
    def without(self, sender: Sender | None) -> Iterator[None]:
        """Shows the load that a gang meets, which leaves out its own."""
        booked = sender if sender in self.senders else None
        if booked:
            booked.book(-1)
        try:
            self.refresh()
            yield
        finally:
            if booked:
                booked.book(1)
