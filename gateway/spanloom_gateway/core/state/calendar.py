"""The calendar: places that are reserved for a time, and which jobs may be in them until then.

Users say "booking" for an entry that has a tenant. The code does not, since a `Booking` is a placement.
"""

from collections.abc import Iterator
from math import inf

from msgspec import Struct

from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.saving import (
    cannot_save,
    has_work_to_lose,
    save_interval_s,
    saves_on_request,
)
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.decisions import EntryAdded
from spanloom_schemas.log.gang import Place
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.calendar import EntrySpec

SHORTEST_RUN_S = 600  # that is worth starting in a place which must then be cleared
_UNLENT_S = 900  # at the start of a booking, so that a tenant who comes on time waits for no one
_TEARDOWN_S = 30  # for workers to go, after their grace
_REPLICAS_NOTICE_S = 1800  # in which a service's replicas leave one at a time
_FOR_A_TENANT = Reason("booked", "moved off nodes that are booked for another tenant")
_FOR_MAINTENANCE = Reason("maintenance", "moved off nodes that are due for maintenance")

NodeNames = dict[str, tuple[str, ...]]  # by cluster


class Entry(Struct, eq=False):
    """A reservation whose holder is a tenant, or nobody, and whose start is fixed."""

    added: EntryAdded
    names: NodeNames
    nodes: dict[Node, None]  # the same, in a fixed order
    has_begun: bool = False

    @property
    def spec(self) -> EntrySpec:
        return self.added.spec

    @property
    def tenant(self) -> str | None:
        return self.spec.booking.tenant if self.spec.booking else None

    @property
    def place(self) -> Place:
        return Place(dict(self.names), self.spec.from_s)

    @property
    def reason(self) -> Reason:
        """Why a gang must leave."""
        return _FOR_A_TENANT if self.tenant else _FOR_MAINTENANCE

    @property
    def gpus(self) -> int:
        return sum(node.type.gpus for node in self.nodes)

    @property
    def lends_from_s(self) -> float:
        return self.spec.from_s + _UNLENT_S if self.spec.booking else inf

    def overlaps(self, other: "Entry") -> bool:
        return self.spec.from_s < other.spec.to_s and other.spec.from_s < self.spec.to_s

    def comes_within(self, grace_s: float, now_s: float) -> bool:
        return max(self.spec.from_s - now_s, 0) < grace_s

    def ask_by_s(self, grace_s: float) -> float:
        """Returns when a job with this grace must be asked to stop, to be gone on time."""
        return self.spec.from_s - grace_s - _TEARDOWN_S

    def tolerates(self, job: Job, start_s: float, grace_s: float, now_s: float) -> bool:
        """Whether a run that starts at `start_s` need not be stopped for the entry's start."""
        if job.tenant == self.tenant or (now_s >= self.lends_from_s and can_make_way(job)):
            return True
        limit_s = job.spec.time_limit_s or job.spec.lifetime_s
        return bool(limit_s and start_s + limit_s + grace_s <= self.spec.from_s)

    def admits(self, job: Job, grace_s: float, now_s: float) -> bool:
        """Whether the job may start in the place now."""
        if self.tolerates(job, now_s, grace_s, now_s):
            return True
        return can_make_way(job) and now_s + SHORTEST_RUN_S + notice_s(job) <= self.ask_by_s(grace_s)


def can_make_way(job: Job) -> bool:
    return job.spec.preemptible and not cannot_save(job)


def notice_s(job: Job) -> float:
    """Returns how long it may take before the job comes to a moment at which a stop does no harm."""
    if job.membership.replica:
        return _REPLICAS_NOTICE_S
    return 0 if saves_on_request(job) or not has_work_to_lose(job) else save_interval_s(job) or 0


class Calendar(dict[str, Entry]):
    """The entries that have not ended, by name, in the order in which they were made."""

    def active_for(self, tenant: str) -> Iterator[Entry]:
        return (entry for entry in self.values() if entry.has_begun and entry.tenant == tenant)

    def shelters(self, gang: Attempt) -> bool:
        """Whether the gang runs wholly on nodes that are its tenant's for now."""
        if not (own := list(self.active_for(gang.job.tenant))):
            return False
        return all(any(node in entry.nodes for entry in own) for node in gang.footprint.all_nodes())
