"""Questions about one replica."""

from itertools import takewhile

from msgspec.structs import replace

from spanloom_gateway.core.job import Job, Phase, Run
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.spec.job import Readiness
from spanloom_schemas.wire.assignments import Serving

_STEADY_AFTER_S = 600  # a run that lasts this long wipes out the failures before it
OWN_ENDINGS = ("finished", "failed", "time_limit")


def revision_of(job: Job) -> int:
    assert job.as_replica is not None
    return job.as_replica.revision


def is_running(job: Job) -> bool:
    attempt = job.attempt
    return attempt is not None and attempt.phase is Phase.COMMITTED and attempt.all_started


def has_been_ready(job: Job) -> bool:
    """In the run that it is in now. With no ports, to run is to be ready."""
    if not (job.as_replica and job.attempt and is_running(job)):
        return False
    return not job.spec.ports or job.as_replica.ready_in == job.attempt.id


def has_faltered(job: Job) -> bool:
    """It has passed its check in this run, and fails it now."""
    return bool(job.spec.ports and job.as_replica and not job.as_replica.endpoint and has_been_ready(job))


def is_ready(state: RegionState, job: Job) -> bool:
    """One in a silent cluster is not, because nothing would say if it failed."""
    if not (job.attempt and has_been_ready(job)) or has_faltered(job):
        return False
    is_sound = not (job.attempt.gone or job.attempt.fault or job.suspended)
    return is_sound and state.silent.isdisjoint(job.attempt.clusters)


def recent_failures(job: Job) -> list[Run]:
    """The latest runs that have each ended soon, and of their own accord. The newest is first."""
    ended = (run for run in reversed(job.runs) if run.end_s is not None)
    return list(takewhile(_failed_soon, ended))


def _failed_soon(run: Run) -> bool:
    return run.ended_by in OWN_ENDINGS and (run.end_s or 0) - run.start_s < _STEADY_AFTER_S


def failures_before(job: Job, run: Run, now_s: float) -> int:
    """How many count towards the back-off after this run, which is ending now."""
    return len(recent_failures(job)) if now_s - run.start_s < _STEADY_AFTER_S else 0


def serving_of(job: Job) -> Serving | None:
    if (replica := job.as_replica) is None:
        return None
    ports, check = job.spec.ports, job.spec.readiness or Readiness()
    readiness = replace(check, port=check.port or next(iter(ports))) if ports else None
    return Serving(replica.service, replica.service_name, replica.revision, ports, readiness, replica.index)
