"""Where GPU time went, and what a stop would cost. Amounts are GPU-hours."""

from msgspec import UNSET, Struct, UnsetType

from spanloom_schemas.log.gpu_time import Cause, Period


class GpuHours(Struct, frozen=True):
    kept: float  # including what running jobs have yet to save
    redone: float
    overhead: float  # saving and restarting
    idle_while_jobs_wait: float


class GpuTime(GpuHours, frozen=True):
    goodput: float | None  # `kept` over the sum of the four
    unsaved: float  # the part of `kept` that a fault would destroy now
    unreported: float  # the part of `redone` that is only an upper bound, since its jobs report nothing
    unused_in_slices: float  # held with no job on it, and in none of the four
    redone_by: dict[Cause, float]
    overhead_by: dict[Cause, float]
    # Lost to slow and shared links, and a fifth part of the sum. Only `speed: modelled` gives it.
    slowed: float | UnsetType = UNSET


class GpuTimeReport(Struct, frozen=True):
    since_s: float
    total: GpuTime  # the region's or, for a member, that of its own tenants
    tenants: dict[str, GpuTime]  # by path; a parent's includes its children's


class PeriodTime(GpuHours, frozen=True):
    """The GPU time of a stretch of time. The keys mean what they do in `GpuTime`."""

    goodput: float | None
    unreported: float
    redone_by: dict[Cause, float]
    overhead_by: dict[Cause, float]


class GoodputStep(Struct, frozen=True):
    from_s: float
    to_s: float
    time: PeriodTime


class JobLoss(Struct, frozen=True):
    """What one job lost to one cause."""

    id: str
    name: str
    tenant: str
    cause: Cause
    redone: float
    overhead: float
    is_upper_bound: bool


class GoodputHistory(Struct, frozen=True):
    period: Period
    step_s: float
    steps: list[GoodputStep]  # the oldest first; the first and the last may be short
    total: PeriodTime
    tenants: dict[str, PeriodTime]  # by path; a parent's includes its children's
    losses: list[JobLoss]  # the ten largest, among the jobs that the gateway remembers


class StopCost(Struct, frozen=True):
    redone: float
    overhead: float
    is_upper_bound: bool  # the job reports nothing, so it may have saved unseen
