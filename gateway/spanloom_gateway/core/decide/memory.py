"""What a leader remembers between rounds. None of it is in the log, and a new leader starts without it."""

from collections.abc import Iterable
from math import inf
from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.queue import Bucket, Request
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_schemas.log.gang import Place


class Timers(Struct):
    """The part of the memory that changes what a round decides, and not only how long it takes."""

    queue_deferred_since_s: float | None = None
    defrag_paused_until_s: float = 0  # a search for moves takes milliseconds, so a failure starts a pause
    defrag_was_skipped: bool = False
    deadlocks_paused_until_s: float = 0


class FailedSearch(Struct, frozen=True):
    """A search for victims that found none, or none whose stop paid."""

    inputs: object
    version: int  # of the state
    reports: int  # its count of them
    available_gpus: int
    paused_until_s: float
    pays_at_s: float | None


class EntryRest(Struct, frozen=True):
    """Until when a calendar entry needs no attention, unless its nodes or their health change."""

    inputs: object
    plan_at_s: float = 0
    clear_at_s: float = 0


class QueueRest(Struct, frozen=True):
    """A pass over the queue that still holds once its round's record is applied, if nothing else comes."""

    version: int  # of the state, then
    tenancy_version: int
    until_s: float


class LeaderMemory:
    """The soft state that goes with one `RegionState`. It is all that `decide` writes to."""

    def __init__(self, *, is_winding_down: bool = False) -> None:
        self.is_winding_down = is_winding_down  # the log is full, so rounds leave waiting jobs where they are
        self.timers = Timers()
        # The state's version at the last round, and when the next is due if that stays the same.
        self.round_version = -1
        self.next_round_s: float | None = None
        # Left by the last round that decided nothing: the count of events other than routine reports, when
        # time alone may change that, and from when a report may.
        self.rested_at = -1
        self.rests_until_s: float | None = None
        self.wake_s = self.awaits_saves_from_s = inf
        self.queue_rest: QueueRest | None = None  # left by the last round
        self.job_errors: dict[str, Exception] = {}  # of the last round, by job id, for the caller to log
        # Work that is left to do. Services and slices go by id, so that an ended one is not kept alive.
        self.services_due_s: dict[str, float] = {}
        self.slices_to_fill: dict[str, None] = {}
        self.leaves_to_assess: dict[Account, None] = {}
        # Masks of the tenants with a waiting job that fits their floor, or that outranks a gang of their own.
        self.claiming_floor = 0
        self.outranking = 0
        # Searches that failed, and need not be repeated until the state has changed in some way.
        self.no_room: set[Request | Bucket | Attempt] = (
            set()
        )  # in the region, on booked nodes, or for a claim
        self.no_room_outside: dict[Request, list[Place]] = {}  # the places of reservations
        self.has_missed = WeakSet[Request]()
        self.no_victims: dict[tuple[Bucket, bool], FailedSearch] = {}
        self.no_slice_can_grow = False
        self.calendar_rests: dict[str, EntryRest] = {}  # by name
        self.fabric_planned_at = -1

        self._round: tuple[int, float] | None = None
        self._timers_before = Timers()
        self._tenancy: Tenancy | None = None
        self._capacity_version = self._health_changes = -1
        self._leaves_read = self._services_read = self._slices_read = 0  # versions of the journals

    def begin_round(self, state: RegionState, now_s: float) -> bool:
        """Takes in what has changed in the state, and returns whether the last pass over the queue holds.

        A round that is run again starts from the same timers.
        """
        if self._round != (state.version, now_s):
            self._round, self._timers_before = (state.version, now_s), self.timers
        self.timers = replace(self._timers_before)
        queue_rests = self.queue_rest is not None and _still_holds(self.queue_rest, state, now_s)
        self.queue_rest = None
        if self._capacity_version != state.capacity_version:
            self._capacity_version, self.no_slice_can_grow = state.capacity_version, False
            if not queue_rests:
                self.no_room.clear()
                self.no_room_outside.clear()
        if self._tenancy is not state.tenancy:
            self._tenancy, self.leaves_to_assess, self._leaves_read = state.tenancy, {}, 0
            self.claiming_floor = self.outranking = 0
        self._read_journals(state)
        return queue_rests

    @property
    def has_paused_defrag(self) -> bool:
        """Whether this round has searched in vain for moves."""
        return self.timers.defrag_paused_until_s != self._timers_before.defrag_paused_until_s

    def _read_journals(self, state: RegionState) -> None:
        tenancy, services, slices = state.tenancy, state.services, state.slices
        if self._leaves_read != tenancy.changes.version:
            for leaf in tenancy.changes.since(self._leaves_read, tenancy.leaves.copy):
                self.leaves_to_assess[leaf] = None
            self._leaves_read = tenancy.changes.version
        if self._services_read != services.changes.version:
            self.services_due_s |= dict.fromkeys(
                services.changes.since(self._services_read, services.live.keys), 0
            )
            self._services_read = services.changes.version
        if self._slices_read != slices.changes.version:
            self._note_slices(slices.changes.since(self._slices_read, slices.with_queues))
            self._slices_read = slices.changes.version
        if self._health_changes != state.federation.health_changes:
            self._health_changes = state.federation.health_changes
            self._note_slices(slices.with_queues())

    def _note_slices(self, changes: Iterable[tuple[str, bool]]) -> None:
        for slice_id, has_waiting_jobs in changes:
            if has_waiting_jobs:
                self.slices_to_fill[slice_id] = None
            else:
                self.slices_to_fill.pop(slice_id, None)


def _still_holds(rest: QueueRest, state: RegionState, now_s: float) -> bool:
    # Were the record lost, and as many other events applied in its place, its jobs would still be due.
    is_unchanged = (state.version, state.tenancy.changes.version) == (rest.version, rest.tenancy_version)
    return is_unchanged and now_s < rest.until_s and not state.deadlines.due(now_s)
