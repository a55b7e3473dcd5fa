"""What a change to a job, or a drain, would stop."""

from msgspec import Struct

from spanloom_schemas.api.gpu_time import StopCost
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.values import Document


class JobAction(Document, frozen=True):
    """Either a cancel, or the body of a PATCH."""

    cancel: bool = False
    change: JobChange | None = None

    def __post_init__(self) -> None:
        if self.cancel == (self.change is not None):
            raise ValueError("give either `cancel` or `change`")


class AffectedJob(Struct, frozen=True):
    id: str
    name: str
    tenant: str
    gpus: int


class StoppedJob(AffectedJob, frozen=True):
    may_save: bool  # it is given its grace first
    cost: StopCost
    expected_s: float | None  # of a stop that is put off until it pays; None if it would begin at once


class Price(Struct, frozen=True):
    stopped: list[StoppedJob]  # the reader's, the costliest first; at most 100
    stopped_jobs: int  # how many of the reader's there are in all
    cost: StopCost  # of all those
    hidden_jobs: int  # other tenants', which would be stopped too
    dropped_jobs: int  # that hold no GPUs, and would be cancelled
    staying: list[AffectedJob]  # that would still be on the cluster's drained nodes; at most 100
    staying_jobs: int
