"""Decides who may run a command inside a job's worker."""

from spanloom_gateway.core.commands import OpenSession, RefusedError
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import Decision, SessionOpened


def open_session(state: RegionState, command: OpenSession, now_s: float) -> list[Decision]:
    job = state.job(command.job)
    require_owner(job, command.actor)
    if not any(run.attempt == command.attempt and run.end_s is None for run in job.runs):
        raise RefusedError("conflict", f"job {job.spec.name} is not running; try again once it is")
    return [
        SessionOpened(
            now_s, command.actor, command.attempt, command.worker, command.session, command.terminal
        )
    ]


def require_owner(job: Job, actor: str) -> None:
    """A worker holds its owner's secrets, so no role lets anyone else in."""
    if actor != (owner := job.submission.actor):
        raise RefusedError("forbidden", f"only {owner}, who submitted job {job.spec.name}, may enter it")
