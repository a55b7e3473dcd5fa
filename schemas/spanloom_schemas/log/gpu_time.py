"""The accounts of where GPU time went, as a snapshot stores them. Amounts are GPU-seconds."""

from typing import Literal

from msgspec import Struct, field

Cause = Literal["eviction", "fault", "failure", "move", "resize", "suspension", "time_limit"]
Period = Literal["hour", "day", "month"]


class TimeAccount(Struct, omit_defaults=True, gc=False):
    """One job's or one tenant's GPU time up to `as_of_s`, and the GPUs that have added to it since."""

    as_of_s: float = 0
    idle_mark_s: float = 0  # the ledger's `idle_per_gpu_s` at that time
    working_gpus: int = 0  # of runs whose work a stop could destroy
    serving_gpus: int = 0  # of runs that have none to lose
    unused_gpus: int = 0  # of slices, less those of the jobs in them
    waiting_gpus: int = 0
    worked: float = 0  # what is not yet saved, redone or overhead is unsaved
    served: float = 0
    unused: float = 0
    idle: float = 0
    saved: float = 0
    redone: dict[Cause, float] = field(default_factory=dict)
    overhead: dict[Cause, float] = field(default_factory=dict)
    unreported: float = 0  # the part of `redone` that is of jobs which report nothing


class JobTimeAccount(TimeAccount, omit_defaults=True, gc=False):
    """A job's account, which includes its members' time. The fields here are about the job alone."""

    asks_gpus: int = 0  # while it waits
    settled_s: float | None = None  # up to when its present run's time is saved or lost
    restarts_after: Cause | None = None  # what ended its last run, until the restart has been counted
    saved_for_stop: bool = False


class Totals(Struct, frozen=True, omit_defaults=True, gc=False):
    """The sums of a tenant's accounts."""

    used: float = 0  # by runs, including what was then lost
    idle: float = 0
    unreported: float = 0
    redone: dict[Cause, float] = field(default_factory=dict)
    overhead: dict[Cause, float] = field(default_factory=dict)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            self.used + other.used,
            self.idle + other.idle,
            self.unreported + other.unreported,
            _added(self.redone, other.redone),
            _added(self.overhead, other.overhead),
        )


def _added(losses: dict[Cause, float], more: dict[Cause, float]) -> dict[Cause, float]:
    return losses | {cause: losses.get(cause, 0) + amount for cause, amount in more.items()}


class Reading(Struct, frozen=True):
    """Every tenant's totals at one time."""

    at_s: float
    tenants: dict[str, Totals]


class SavedLedger(Struct, frozen=True):
    since_s: float
    now_s: float
    built_gpus: int
    held_gpus: int
    waiting_gpus: int
    idle_per_gpu_s: float
    tenants: list[tuple[str, str, TimeAccount]]  # each with its tenant and model
    history: dict[Period, list[Reading]] = field(default_factory=dict)  # the oldest first
