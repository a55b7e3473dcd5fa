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


class SavedReading(Struct, frozen=True):
    """The ledger at one time."""

    at_s: float
    idle_per_gpu_s: float
    changed: list[tuple[str, str, TimeAccount]]  # the accounts that differ from the reading before


class SavedLedger(Struct, frozen=True):
    since_s: float
    now_s: float
    built_gpus: int
    held_gpus: int
    waiting_gpus: int
    idle_per_gpu_s: float
    tenants: list[tuple[str, str, TimeAccount]]  # each with its tenant and model
    history: dict[Period, list[SavedReading]] = field(default_factory=dict)  # the oldest first
