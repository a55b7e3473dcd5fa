"""Slices, as the API gives them."""

from spanloom_gateway.core.queries.jobs import state_of
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import Slice
from spanloom_schemas.api.jobs import SliceView


def slice_view(state: RegionState, own: Slice) -> SliceView:
    job, ground, expiry = own.job, own.backing, own.expiry()
    return SliceView(
        id=job.id,
        name=job.spec.name,
        tenant=job.tenant,
        state=state_of(job),
        reason=Reasons(state).of(job),
        gpus=job.spec.gpus,
        held_gpus=ground.footprint.gpus if ground else 0,
        busy_gpus=own.busy_gpus,
        nodes=len(ground.footprint.all_nodes()) if ground else 0,
        running_jobs=len(own.attempts),
        waiting_jobs=len(own.queue.bucket_of),
        expires_s=expiry[0] if expiry else None,
    )
