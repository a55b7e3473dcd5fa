"""What a slice shows: its view, its workers, why it is not growing, and why a job in it waits."""

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.decide.booking import AtCeiling, floor_claim, within_ceilings
from spanloom_gateway.core.decide.slices.jobs import find_room_in
from spanloom_gateway.core.decide.slices.resizing import growth_of
from spanloom_gateway.core.decide.slices.rules import why_never_in
from spanloom_gateway.core.placement.search import find_any_placement
from spanloom_gateway.core.queries.visibility import Reader, StoredReason, visible_reason
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import cannot_save
from spanloom_gateway.core.state.slice_pool import gpu_masks
from spanloom_gateway.core.state.slices import Slice, as_slice
from spanloom_gateway.core.topology.bits import members
from spanloom_gateway.core.topology.node import CLOSED
from spanloom_schemas.api.jobs import JobState, SliceView, TakenGpus, Worker
from spanloom_schemas.errors import count
from spanloom_schemas.log.reasons import Reason


def require_slice(state: RegionState, job_id: str) -> Slice:
    if (slice_ := as_slice(state.job(job_id))) is None:
        raise RefusedError("not_found", f"job {job_id!r} is not a slice")
    return slice_


def slice_view(slice_: Slice, job_state: JobState, reason: Reason | None) -> SliceView:
    job, backing, expiry = slice_.job, slice_.backing, slice_.expiry()
    return SliceView(
        id=job.id,
        name=job.spec.name,
        tenant=job.tenant,
        state=job_state,
        reason=reason,
        gpus=job.spec.gpus,
        held_gpus=backing.footprint.gpus if backing else 0,
        busy_gpus=slice_.busy_gpus,
        nodes=len(backing.footprint.all_nodes()) if backing else 0,
        running_jobs=len(slice_.attempts),
        waiting_jobs=len(slice_.queue.bucket_of),
        expires_s=expiry[0] if expiry else None,
        taken=_taken_gpus(backing) if backing else (),
    )


def _taken_gpus(backing: Attempt) -> tuple[TakenGpus, ...]:
    masks = gpu_masks(backing.placement)
    nodes = sorted(backing.footprint.all_nodes(), key=lambda node: (node.cluster, node.name))
    taken = ((node, masks[node.cluster, node.name] & node.foreign) for node in nodes)
    return tuple(TakenGpus(node.cluster, node.name, tuple(members(gpus))) for node, gpus in taken if gpus)


def merge_slice_workers(kind: str, workers: list[Worker]) -> list[Worker]:
    """Returns a slice's one-GPU workers merged into one for each node, and any other job's as they are."""
    if kind != "slice":
        return workers
    by_node: dict[tuple[str, str], list[Worker]] = {}
    for worker in workers:
        by_node.setdefault((worker.cluster, worker.node), []).append(worker)
    return [
        Worker(
            *node,
            gpus=tuple(sorted(gpu for worker in group for gpu in worker.gpus)),
            nics=tuple(sorted({nic for worker in group for nic in worker.nics})),
            numa=tuple(sorted({socket for worker in group for socket in worker.numa})),
        )
        for node, group in by_node.items()
    ]


def why_waiting_in(slice_: Slice, job: Job) -> Reason:
    """Returns why a job in the slice is not running."""
    name, backing = slice_.job.spec.name, slice_.backing
    if slice_.job.outcome:
        return Reason("slice_ended", f"slice {name} has ended, so this job is about to be cancelled")
    if reason := why_never_in(slice_, job.spec, job.demand):
        return reason
    if backing is None or not slice_.is_open:
        return Reason(
            "slice_not_ready", f"slice {name} does not hold its GPUs just now; ask why of the slice"
        )
    if find_room_in(slice_, job, find_any_placement):
        if sum(map(len, slice_.queue.by_leaf.values())) == 1:  # every waiting job is like this one
            return Reason("about_to_start", f"slice {name} has room, and the next round fills it")
        hint = "; a job that can save may start past them" if cannot_save(job) else ""
        return Reason("slice_in_line", f"slice {name} has room, which the jobs ahead of it get first{hint}")
    free = backing.gpus - slice_.busy_gpus
    message = f"slice {name} has {free} of its {count(backing.gpus, 'GPU')} free, which cannot hold this job"
    if silent := [cluster for cluster in backing.clusters if cluster in slice_.pool.live.silent]:
        return Reason("slice_not_ready", f"{message} while nothing is heard from {', '.join(silent)}")
    if closed := sorted(node.name for node in backing.footprint.all_nodes() if node.condition == CLOSED):
        message += f"; {len(closed)} of its nodes, such as {closed[0]}, are drained or closed to new work"
    if taken := _taken_gpus(backing):
        message += (
            f"; other pods have taken {sum(len(each.gpus) for each in taken)} of them, as on {taken[0].node}"
        )
    if backing.gpus < slice_.job.spec.gpus:
        message += f"; it is waiting to grow to {slice_.job.spec.gpus}"
    return Reason("slice_full", message)


def why_not_growing(state: RegionState, attempt: Attempt, reader: Reader) -> Reason | None:
    """Returns why a slice holds fewer GPUs than it asks for. Returns None for any other attempt."""
    job, slice_ = attempt.job, as_slice(attempt.job)
    if not (slice_ and slice_.is_open and attempt.gpus < job.spec.gpus):
        return None
    account, extra = state.accounts[job.tenant], growth_of(attempt, job.spec.gpus)
    allowed = within_ceilings(state.federation, account, extra.demand)
    if back_off := job.retries.back_off:
        pause = visible_reason(state, job, StoredReason(back_off.reason), reader)
        cause = f"will try again after a pause: {pause.message}"
    elif isinstance(allowed, AtCeiling):
        cause = f"they would pass the ceiling of {allowed.account.path} on {allowed.resource}"
    elif not job.spec.preemptible and floor_claim(state, account, extra) is None:
        cause = f"it is not preemptible, so they must fit the floor of {account.path}"
    else:
        cause = "there is no room for them"
    return Reason(
        "growing", f"it holds {count(attempt.gpus, 'GPU')} and wants {extra.spec.gpus} more; {cause}"
    )
