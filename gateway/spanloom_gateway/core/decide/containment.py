"""Keeps a fault in Spanloom to the one job that shows it: that job fails, and the others go on."""

from collections.abc import Iterator
from contextlib import contextmanager

from spanloom_gateway.core.decide.lifecycle import back_off
from spanloom_gateway.core.state.job import Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import Decision, GangAborted, GangStopped, JobFailed
from spanloom_schemas.log.reasons import INTERNAL_ERROR


class JobError(Exception):
    """Work on this job raised the exception that is this one's cause."""

    def __init__(self, job: Job) -> None:
        super().__init__(f"job {job.id}")
        self.job = job


@contextmanager
def blaming(job: Job) -> Iterator[None]:
    """Marks work on one job in the middle of another's turn, such as a victim's move."""
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        raise JobError(job) from error


def failure(state: RegionState, job: Job, now_s: float) -> list[Decision]:
    """Returns the events that fail a job. A run gets its time to save, since the fault is not its own."""
    events: list[Decision] = []
    attempt = job.attempt
    if attempt and attempt.phase is Phase.COMMITTED:
        events.append(GangStopped(now_s, attempt.id, "failed", INTERNAL_ERROR, now_s + state.grace_s(job)))
    elif attempt and attempt.run is None:
        events.append(GangAborted(now_s, attempt.id, INTERNAL_ERROR))
    if job.outcome is not None:
        return events
    # A replica that failed would be replaced at once by one just like it.
    is_replica = job.membership.replica is not None
    return [
        *events,
        back_off(job, INTERNAL_ERROR, now_s) if is_replica else JobFailed(now_s, job.id, INTERNAL_ERROR),
    ]
