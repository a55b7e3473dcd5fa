"""Hands a member's command to the decider, and charges the member for what it will cost there."""

from spanloom_gateway.api.auth.limits import Service
from spanloom_gateway.api.http.routing import Call
from spanloom_gateway.core.commands import Cancel, Change, OpenSession, Submit
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.services import peak_replicas

# Commands share a record, so their time cannot be measured apart. A command's weight estimates it, in jobs.
_JOB_S = 50e-6
_BYTES_PER_JOB = 512
_DECIDER = Service("decider", places=128)  # about one record's worth


async def execute(call: Call, command: Submit | Change | Cancel | OpenSession, unsent_bytes: int = 0) -> Job:
    """Returns the command's job once the command is applied, and it is the caller's turn to be answered.

    The state may have forgotten the job by then. For a repeated key, it is the first job with that key.
    `unsent_bytes` is what the command holds beyond the request's body.
    """
    size = 0 if isinstance(command, Cancel) else len(await call.request.read()) + unsent_bytes
    call.meter.count_log_bytes(size)
    state = call.gateway.state
    job = state.jobs.get(command.job)
    weight = _jobs_touched(job, command) + size // _BYTES_PER_JOB
    async with call.meter.queued_for(_DECIDER, 1 + weight):
        call.meter.charge_thread(weight * _JOB_S)
        await call.gateway.execute(command)
    if isinstance(command, Submit) and command.request_key:
        job = state.job(state.jobs.request_keys[command.actor, command.request_key])
    job = job or state.job(command.job)
    await call.meter.pace()
    return job


def _jobs_touched(job: Job | None, command: Submit | Change | Cancel | OpenSession) -> int:
    """Returns how many copies, replicas or jobs in a slice the command makes, changes or ends."""
    if isinstance(command, Submit):
        return peak_replicas(command.spec) if command.spec.kind == "service" else command.spec.array or 0
    members = len(job.kind.members) if job else 0
    if isinstance(command, Change) and (command.change.replicas or command.change.schedule):
        return max(members, peak_replicas(command.change))
    return members
