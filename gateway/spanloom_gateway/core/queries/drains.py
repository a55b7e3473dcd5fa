"""How far a cluster's drain has come."""

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.region import DrainView, JobOnDrained
from spanloom_schemas.errors import describe_unknown


def drain_view(state: RegionState, cluster: str, reader: Reader = AUDITOR) -> DrainView:
    """Returns a cluster's drained nodes, and the reader's jobs that are still on them."""
    if cluster not in state.clusters:
        raise RefusedError("not_found", describe_unknown("cluster", cluster, state.clusters))
    nodes = sorted(name for name, node in state.clusters[cluster].nodes.items() if node.drained)
    drained = set(nodes)  # by name, since a job in a slice holds the slice's own copies of nodes
    jobs = {
        attempt.job.id: JobOnDrained(attempt.job.id, attempt.job.spec.name, _is_preemptible(attempt.job))
        for attempt in state.attempts.values()
        if (holds := attempt.footprint.nodes.get(cluster))
        and not drained.isdisjoint(node.name for node in holds.nodes)
        and reader.sees(attempt.job.tenant)
    }
    return DrainView(cluster, tuple(nodes), tuple(jobs.values()))


def _is_preemptible(job: Job) -> bool:
    return (job.membership.slice or job).spec.preemptible
