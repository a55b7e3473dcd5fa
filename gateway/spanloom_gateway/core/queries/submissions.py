"""What an edge may submit, and what it is told of the jobs that it has submitted."""

import heapq

from msgspec.structs import replace

from spanloom_gateway.core import faults
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.jobs import state_of
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.visibility import Reader, run_reason
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.errors import join_words, quote
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.wire.submissions import EDGE_ACTOR, WORKLOAD_KEY, JobStatus

_MAX_KEYS_LISTED = 2000
_MAX_NODES_NAMED = 8


def authorised(state: RegionState, cluster: str, key: str, spec: JobSpec) -> JobSpec:
    """Returns the job, confined to the clusters that its tenant allows this edge. Raises RefusedError."""
    allowed = _clusters_allowed(state, cluster, spec.tenant or "")
    if not allowed:  # the same answer whether or not the tenant exists
        raise RefusedError(
            "forbidden",
            f"the edge of {cluster} may not submit for tenant {quote(spec.tenant or '')}: "
            f"list it under that tenant's `edges` in the region",
        )
    if spec.slice:
        raise RefusedError("forbidden", "slice: an edge may not submit to a slice, which can be anywhere")
    wanted = (cluster,) if key.startswith(WORKLOAD_KEY) else spec.clusters or allowed
    if others := [name for name in wanted if name not in allowed]:
        raise RefusedError(
            "forbidden",
            f"clusters: the tenant's `edges` lets the edge of {cluster} use {join_words(allowed, 'and')}, "
            f"not {quote(others[0])}",
        )
    return replace(spec, clusters=wanted)


def job_of(state: RegionState, cluster: str, key: str) -> Job | None:
    return state.jobs.get(state.jobs.request_keys.get((EDGE_ACTOR + cluster, key), ""))


def unfinished_keys(state: RegionState, cluster: str, after: str) -> tuple[str, ...]:
    """Returns the next page of the keys of the edge's unfinished jobs. It is empty at the end."""
    jobs, edge = state.jobs, EDGE_ACTOR + cluster
    keys = (
        key
        for (actor, key), job_id in jobs.request_keys.items()
        if actor == edge and key > after and jobs[job_id].outcome is None
    )
    return tuple(heapq.nsmallest(_MAX_KEYS_LISTED, keys))


def status_of(state: RegionState, job: Job, reasons: Reasons) -> JobStatus:
    """Returns what a member of the job's tenant may see, since all of its namespace will read this."""
    try:
        return _status_of(state, job, reasons)
    except Exception as error:
        faults.report(job.id, error)
        return JobStatus(state_of(job), job.id, faults.DEGRADED, job.spec.gpus)


def _status_of(state: RegionState, job: Job, reasons: Reasons) -> JobStatus:
    reader = Reader((job.tenant,))
    status = JobStatus(state_of(job), job.id, reasons.of(job, reader), job.spec.gpus, len(job.runs))
    if not job.runs:
        return status
    run = job.runs[-1]
    nodes = list(
        dict.fromkeys(f"{part.cluster}/{node}" for part in run.placement.parts for node in part.nodes)
    )
    rest = f" and {len(nodes) - _MAX_NODES_NAMED} more" if len(nodes) > _MAX_NODES_NAMED else ""
    named = ", ".join(nodes[:_MAX_NODES_NAMED]) + rest
    return replace(status, nodes=named, last_stop=_last_stop(state, job, reader))


def _last_stop(state: RegionState, job: Job, reader: Reader) -> str:
    for run in reversed(job.runs):
        if reason := run_reason(state, job, run, reader):
            return f"attempt {run.attempt.number} was stopped: {reason.message}"
    return ""


def _clusters_allowed(state: RegionState, cluster: str, path: str) -> tuple[str, ...]:
    """Returns the nearest entry for the edge, from the tenant upwards."""
    siblings, allowed = state.config.tenants, tuple[str, ...]()
    for name in path.split("/"):
        if (tenant := next((each for each in siblings if each.name == name), None)) is None:
            return ()
        siblings, allowed = tenant.children, tenant.edges.get(cluster, allowed)
    return allowed
