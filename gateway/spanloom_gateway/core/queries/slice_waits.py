"""Why a job in a slice is not running, and why a slice is not growing."""

from spanloom_gateway.core.decide.booking import AtCeiling, floor_claim, within_ceilings
from spanloom_gateway.core.decide.slices.jobs import find_room_in
from spanloom_gateway.core.decide.slices.resizing import growth_of
from spanloom_gateway.core.decide.slices.rules import why_never_in
from spanloom_gateway.core.placement.search import find_any_placement
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import Slice
from spanloom_gateway.core.topology.node import CLOSED
from spanloom_schemas.log.reasons import Reason


def wait_in(own: Slice, job: Job) -> Reason:
    name, ground = own.job.spec.name, own.backing
    if reason := why_never_in(own, job.spec, job.demand):
        return reason
    if ground is None or not own.is_open:
        return Reason(
            "slice_not_ready", f"slice {name} does not hold its GPUs just now; ask why of the slice"
        )
    if find_room_in(own, job, find_any_placement):
        if sum(map(len, own.queue.by_leaf.values())) == 1:  # all that wait are like it
            return Reason("about_to_start", f"slice {name} has room, and the next round fills it")
        return Reason("slice_in_line", f"slice {name} has room, which the jobs ahead of it get first")
    free = ground.gpus - own.busy_gpus
    message = f"slice {name} has {free} of its {ground.gpus} GPUs free, which cannot hold this job"
    if silent := [cluster for cluster in ground.clusters if cluster in own.pool.live.silent]:
        return Reason("slice_not_ready", f"{message} while nothing is heard from {', '.join(silent)}")
    if closed := sorted(node.name for node in ground.footprint.all_nodes() if node.condition == CLOSED):
        message += f"; {len(closed)} of its nodes, such as {closed[0]}, are drained or closed to new work"
    if ground.gpus < own.job.spec.gpus:
        message += f"; it is waiting to grow to {own.job.spec.gpus}"
    return Reason("slice_full", message)


def wait_to_grow(state: RegionState, own: Slice, attempt: Attempt) -> Reason:
    job, extra = own.job, growth_of(attempt)
    account = state.accounts[job.tenant]
    allowed = within_ceilings(state.federation, account, extra.demand)
    if job.retries.back_off is not None:
        cause = f"will try again after a pause: {job.retries.back_off.reason.message}"
    elif isinstance(allowed, AtCeiling):
        cause = f"they would pass the ceiling of {allowed.account.path} on {allowed.resource}"
    elif not job.spec.preemptible and floor_claim(state, account, extra) is None:
        cause = f"it is not preemptible, so they must fit the floor of {account.path}"
    else:
        cause = "there is no room for them"
    return Reason("growing", f"it holds {attempt.gpus} GPUs and wants {extra.spec.gpus} more; {cause}")
