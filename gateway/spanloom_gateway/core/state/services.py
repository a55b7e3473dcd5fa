"""Services, and the replicas that they keep running."""

from itertools import takewhile

from spanloom_gateway.core.state.job import Job, Kind, Run
from spanloom_gateway.core.state.journal import Journal
from spanloom_schemas.log.services import Service
from spanloom_schemas.spec.job import JobChange, JobSpec

_STEADY_AFTER_S = 600  # a run that lasts this long wipes out the failures before it

SELF_ENDED = ("finished", "failed", "time_limit")


class ServiceKind(Kind):
    """The kind of a job that is a service. Only its replicas queue and run."""

    name = "service"
    can_queue = False

    def __init__(self, service: Service) -> None:
        self.service = service
        self.members: dict[Job, None] = {}


class Services:
    """The services that have not ended."""

    def __init__(self) -> None:
        self.live: dict[str, Job] = {}  # by id
        self.by_tenant: dict[str, dict[Job, None]] = {}
        self.changes = Journal[str]()  # the ids of those that have changed, or whose replicas have

    def reindex(self, job: Job) -> None:
        """Takes note of a change to a service or a replica, and ignores other jobs."""
        if isinstance(job.kind, ServiceKind):
            if job.outcome is None:
                self.live[job.id] = job
                self.by_tenant.setdefault(job.tenant, {})[job] = None
                self.changes.add(job.id)
            else:
                self.live.pop(job.id, None)
                self.by_tenant.get(job.tenant, {}).pop(job, None)
                job.kind.members.clear()
        elif (replica := job.membership.replica) and (service := self.live.get(replica.service)):
            assert isinstance(service.kind, ServiceKind)
            if job.outcome is None:
                service.kind.members[job] = None
            else:
                service.kind.members.pop(job, None)
            self.changes.add(service.id)


def as_service(job: Job) -> Service | None:
    return job.kind.service if isinstance(job.kind, ServiceKind) else None


def peak_replicas(asked: JobSpec | JobChange) -> int:
    """Returns the most replicas that a service's spec, or a change to it, asks for at any time of day."""
    windows = asked.schedule.windows if asked.schedule else ()
    return max([1 if asked.replicas is None else asked.replicas, *(window.replicas for window in windows)])


def revision_of(job: Job) -> int:
    assert job.membership.replica is not None
    return job.membership.replica.revision


def is_running(job: Job) -> bool:
    return job.attempt is not None and job.attempt.is_running


def has_been_ready(job: Job) -> bool:
    """Whether the replica has passed its check in its present run. With no ports, to run is to be ready."""
    replica = job.membership.replica
    if not (replica and job.attempt and job.attempt.is_running):
        return False
    return not job.spec.ports or replica.ready_in == job.attempt.id


def became_unready(job: Job) -> bool:
    """Whether the replica has passed its check in this run, and fails it now."""
    replica = job.membership.replica
    return bool(job.spec.ports and replica and not replica.endpoint and has_been_ready(job))


def is_ready(job: Job, silent: set[str]) -> bool:
    """Whether the replica takes requests. One in a silent cluster does not, for it may have failed."""
    if not (job.attempt and has_been_ready(job)) or became_unready(job):
        return False
    is_sound = not (job.attempt.gone or job.attempt.fault or job.suspended)
    return is_sound and silent.isdisjoint(job.attempt.clusters)


def is_short(run: Run, end_s: float) -> bool:
    return end_s - run.start_s < _STEADY_AFTER_S


def recent_failures(job: Job) -> list[Run]:
    """Returns the latest runs in a row that soon ended by themselves, the newest first."""
    ended = (run for run in reversed(job.runs) if run.end_s is not None)
    return list(takewhile(lambda run: run.ended_by in SELF_ENDED and is_short(run, run.end_s or 0), ended))
