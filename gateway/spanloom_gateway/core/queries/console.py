"""The console's compact views: a cluster's nodes and their conditions, who holds which GPUs, and job rows."""

from collections.abc import Iterator
from typing import Literal

from spanloom_gateway.core import faults
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.explain import place_in_line
from spanloom_gateway.core.queries.jobs import held_gpus, parents_of, state_of
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.bits import members
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.api.console import (
    ClusterMap,
    Condition,
    HeldPart,
    Holding,
    JobSummary,
    MapGroup,
    Trouble,
)
from spanloom_schemas.errors import describe_unknown

Stage = Literal["waiting", "placed", "ended"]


def cluster_map(state: RegionState, name: str) -> ClusterMap:
    if name not in state.config.clusters:
        raise RefusedError("not_found", describe_unknown("cluster", name, state.config.clusters))
    if (cluster := state.clusters.get(name)) is None:
        return ClusterMap(name, (), [], [])
    inventory, groups = cluster.inventory, []
    for group in inventory.groups:
        profile = inventory.profiles[group.profile]
        groups.append(
            MapGroup(group.path, group.nvlink_domain, profile.model, profile.wiring.gpus, group.names)
        )
    unhealthy = sorted((node for node in cluster.degraded_nodes if node.leaf), key=lambda node: node.name)
    return ClusterMap(
        name, inventory.levels, groups, [trouble for node in unhealthy for trouble in _troubles(node)]
    )


def holdings_of(job: Job, reader: Reader) -> list[tuple[Holding, bool]] | None:
    """Returns the GPUs of each of a job's gangs, if any, and whether it has only a claim on them so far."""
    if job.attempt is None:
        return None
    gangs = filter(None, (job.attempt, job.successor))
    try:
        return [(_holding_of(job, gang, reader), gang.phase is Phase.CLAIMED) for gang in gangs]
    except Exception as error:
        faults.report(job.id, error)
        return None


def _holding_of(job: Job, attempt: Attempt, reader: Reader) -> Holding:
    placement, freed = attempt.placement, attempt.gone if attempt.is_leaving else ()
    parts = [
        HeldPart(part.cluster, part.nodes, part.devices)
        for part in placement.parts
        if part.cluster not in freed
    ]
    gpu_sets = [devices.gpus for devices in placement.devices]
    if not reader.sees(job.tenant):
        return Holding(None, None, None, "job", state_of(job), gpu_sets, parts)
    return Holding(job.id, job.spec.name, job.tenant, job.spec.kind, state_of(job), gpu_sets, parts)


def _troubles(node: Node) -> Iterator[Trouble]:
    if node.closed is not None or node.standing == "closed":
        yield Trouble(node.name, "closed", None)
    if node.drained or node.in_maintenance:
        yield Trouble(node.name, "drained", None)
    masks: dict[Condition, int] = {
        "foreign": node.foreign,
        "throttled": node.throttled,
        "faulty": node.faulty,
    }
    for condition, mask in masks.items():
        if node.health == condition:
            yield Trouble(node.name, condition, None)
        elif mask:
            yield Trouble(node.name, condition, tuple(members(mask)))
    if node.health == "down":
        yield Trouble(node.name, "down", None)


def stage_of(job: Job) -> Stage:
    if job.outcome and job.attempt is None:
        return "ended"
    return "waiting" if state_of(job) in ("queued", "suspended") else "placed"


def belongs_to(job: Job, parent: Job) -> bool:
    """Returns whether the job runs in that slice, or is a copy in that array or a replica of that service."""
    return (
        job.membership.slice is parent
        or job.membership.array is parent
        or (job.membership.replica is not None and job.membership.replica.service == parent.id)
    )


def summary_of(state: RegionState, job: Job, reader: Reader, reasons: Reasons) -> JobSummary:
    run = job.runs[-1] if job.runs else None
    try:
        reason, place = reasons.of(job, reader), place_in_line(state, job)
    except Exception as error:
        faults.report(job.id, error)
        reason, place = faults.DEGRADED, None
    return JobSummary(
        id=job.id,
        name=job.spec.name,
        kind=job.kind.name,
        slice=job.slice_name,
        array=job.array_id,
        tenant=job.tenant,
        job_class=job.spec.job_class,
        priority=job.priority,
        gpus=job.spec.gpus,
        state=state_of(job),
        reason=reason,
        place_in_line=place,
        submitted_s=job.submission.at_s,
        submitted_by=job.submission.actor,
        start_s=run.start_s if run else None,
        end_s=run.end_s if run else None,
        clusters=[part.cluster for part in run.placement.parts] if run else [],
        held_gpus=held_gpus(job),
        parents=parents_of(state, job),
    )
