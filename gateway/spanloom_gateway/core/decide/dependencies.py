"""Which jobs an `after` names, and the end of a job for which one of them has not succeeded."""

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.decide.lifecycle import Lifecycle
from spanloom_gateway.core.decide.validation import invalid_job
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.errors import quote
from spanloom_schemas.log.decisions import Decision, JobFailed
from spanloom_schemas.spec.job import JobSpec

_MAX_DEPENDANTS = 4096  # of one job, counting copies. One event queues them all.


class DependantLifecycle(Lifecycle):
    """A job that awaits others is due only once one of them can no longer succeed."""

    def next_step(self) -> list[Decision]:
        dependencies = self.job.dependencies
        assert dependencies is not None
        assert dependencies.failure is not None
        return [JobFailed(self.now_s, self.job.id, dependencies.failure)]


def awaited_ids(state: RegionState, spec: JobSpec, tenant: str, actor: str) -> tuple[str, ...]:
    """Returns the jobs in `after` that have not succeeded. All exist already, so there can be no cycle."""
    named = dict.fromkeys(_find(state, tenant, actor, reference) for reference in spec.after)
    awaited = [job for job in named if job.outcome != "succeeded"]
    for job in awaited:
        total = sum(each.spec.array or 1 for each in state.jobs.dependants.get(job.id, ())) + (
            spec.array or 1
        )
        if total > _MAX_DEPENDANTS:
            cause = f"{total:,} jobs would wait for {job.spec.name}, and the limit is {_MAX_DEPENDANTS:,}"
            raise RefusedError("too_many_waiting", f"after: {cause}")
    return tuple(job.id for job in awaited)


def _find(state: RegionState, tenant: str, actor: str, reference: str) -> Job:
    """Another tenant's job is refused as a missing one is, to hide that it exists."""
    job = state.jobs.get(reference)
    if job is None or job.tenant != tenant:
        job = state.jobs.newest_named(tenant, reference, actor)
    if job is None:
        raise RefusedError(
            "unknown_job",
            f"after: tenant {tenant} has no job with the name or id {quote(reference)}; submit that first, "
            "or leave it out if it ended so long ago that it is forgotten",
        )
    if job.spec.kind != "job" or job.membership.replica:
        kind = "replica" if job.membership.replica else job.spec.kind
        raise invalid_job("after", f"{job.spec.name} is a {kind}, which has no work to finish")
    return job
