"""Writes the state down. The result shares the state's containers, so encode it before the next event."""

from typing import Any

from spanloom_gateway.core.job import Attempt, Job
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.bits import members
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.observations import Restriction
from spanloom_schemas.log.snapshot import (
    SavedAttempt,
    SavedCluster,
    SavedHistory,
    SavedJob,
    SavedReservation,
    SavedRun,
    SavedSlice,
    SavedState,
)
from spanloom_schemas.values import from_milli

# These fields have the same names and meanings in the state and in a snapshot.
RUN_FIELDS = SavedRun.__struct_fields__
JOB_FIELDS = SavedJob.__struct_fields__[4:]
ATTEMPT_FIELDS = SavedAttempt.__struct_fields__[3:]


def fields_of(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def save(state: RegionState) -> SavedState:
    federation = state.federation
    return SavedState(
        log_id=state.log_id,
        incarnation=state.incarnation,
        format=state.format,
        now_s=state.now_s,
        config=state.config,
        tokens=list(state.tokens.values()),
        clusters={name: _cluster(cluster) for name, cluster in state.clusters.items()},
        chunks=federation.chunks,
        links=list(federation.spine.links),
        link_reports={cluster: list(own.values()) for cluster, own in federation.spine.reports.items()},
        verdicts=list(state.verdicts.values()),
        silent_since_s=state.silent_since_s,
        jobs=[_job(job) for job in state.jobs_by_age],
        finished=[job.id for job in state.finished],
        attempts=[_attempt(attempt) for attempt in state.attempts.values()],
        fabric=state.fabric.save(),
        slices=[
            SavedSlice(job.id, own.ground.id if own.ground else None, own.idle_since_s)
            for job in state.jobs_by_age
            if (own := job.as_slice)
        ],
        unsuccessful={job.id: job.as_array.unsuccessful for job in state.jobs_by_age if job.as_array},
        claims=[attempt.id for attempt in state.claims],
        leaving=[attempt.id for attempt in state.leaving],
        slowed=[(attempt.id, since_s) for attempt, since_s in state.slowed.items()],
        undated=[(attempt.id, saved) for attempt, saved in state.undated.items()],
        reservations=[
            SavedReservation(each.job.id, tenant, model, each.since)
            for (tenant, model), each in state.reservations.by_place.items()
        ],
        histories={
            path: SavedHistory(each.history.running, each.history.last_average, each.history.as_of_s)
            for path, each in state.accounts.items()
        },
        moves=list(state.moves.counted),
        submissions=state.submissions,
        placements=state.placements,
        unconfirmed=sorted(state.unconfirmed),
        unknown_parts=[report for report, _ in state.unknown_parts.values()],
        recent_starts_s=state.recent_starts_s,
        took_a_turn=sorted(state.took_a_turn),
    )


def _cluster(cluster: Cluster) -> SavedCluster:
    nodes = cluster.nodes.values()
    return SavedCluster(
        cluster.inventory,
        departed={node.name: node.type.profile for node in nodes if node.leaf is None},
        restrictions=[
            _restriction(node)
            for node in nodes
            if node.closed is not None or node.foreign or any(node.foreign_host)
        ],
        drained=[node.name for node in nodes if node.drained],
    )


def _restriction(node: Node) -> Restriction:
    cpus, memory_gib, _ = map(from_milli, node.foreign_host)
    return Restriction(node.name, node.closed, tuple(members(node.foreign)), cpus, memory_gib)


def _job(job: Job) -> SavedJob:
    runs = [SavedRun(**fields_of(run, RUN_FIELDS)) for run in job.runs]
    array = (job.in_array[0].job.id, job.in_array[1]) if job.in_array else None
    return SavedJob(job.submission, runs, job.spec.gpus, array, **fields_of(job, JOB_FIELDS))


def _attempt(attempt: Attempt) -> SavedAttempt:
    return SavedAttempt(
        attempt.id, attempt.phase.value, list(attempt.footprint.nodes), **fields_of(attempt, ATTEMPT_FIELDS)
    )
