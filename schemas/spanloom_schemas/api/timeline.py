"""A job's runs in brief: when each ran, why it ended and what that cost. Every key is always present."""

from typing import Literal

from msgspec import Struct

from spanloom_schemas.api.console import JobSummary
from spanloom_schemas.api.gpu_time import GpuTime
from spanloom_schemas.api.jobs import Checkpoint
from spanloom_schemas.log.gang import EndedBy
from spanloom_schemas.log.reasons import JobRef, Reason

Ending = Literal[EndedBy, "suspended", "hung"]


def ending_of(ended_by: EndedBy, reason: Reason | None) -> Ending:
    """Returns a run's end as people are told it. The log ends a suspended run as `cancelled`."""
    if ended_by == "failed" and reason and reason.code == "stalled":
        return "hung"
    return "suspended" if ended_by == "cancelled" and reason and reason.code == "suspended" else ended_by


class Loss(Struct, frozen=True):
    """The time of a run that brought its job no further."""

    redone_s: float  # the work after its last checkpoint
    overhead_s: float  # restarting at its beginning, and saving at its end
    gpu_hours: float  # of both
    is_upper_bound: bool  # the job reports nothing, so it may have saved unseen


class FailedWorker(Struct, frozen=True):
    index: int
    cluster: str
    node: str
    exit_code: int | None


class RunSummary(Struct, frozen=True):
    attempt: int
    start_s: float
    end_s: float | None
    gpus: int
    model: str
    clusters: list[str]
    ending: Ending | None  # set as soon as it is asked to stop
    reason: Reason | None
    evicted_by: JobRef | None  # only HIDDEN_ID, if the reader may not see that job
    failed_worker: FailedWorker | None
    last_step: int | None
    checkpoint: Checkpoint | None  # the last that this run reported
    lost: Loss | None  # once it has ended, if it had work to lose


class Timeline(Struct, frozen=True):
    job: JobSummary
    runs: list[RunSummary]  # oldest first
    time_limit_s: float | None
    retries: int
    retries_used: int
    resume_from: str | None  # the checkpoint that the next run is given
    gpu_time: GpuTime
    as_of_s: float
