"""Turns a command into the events that would carry it out. The state is left as it was."""

from collections.abc import Callable
from typing import Any

from spanloom_gateway.core import commands, operations
from spanloom_gateway.core.admission import resolve, why_never_admitted
from spanloom_gateway.core.circuits import driving
from spanloom_gateway.core.commands import (
    Cancel,
    Change,
    Command,
    RefusedError,
    Schedule,
    Submit,
)
from spanloom_gateway.core.placement.search import Search, find_placement
from spanloom_gateway.core.scheduling.round import run_round
from spanloom_gateway.core.services.changes import change_service, check_new_service
from spanloom_gateway.core.slices.rules import check_resize
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.decisions import Decision, JobCancelled, JobChanged, JobSubmitted


def decide(
    state: RegionState, command: Command, now_s: float, search: Search = find_placement
) -> list[Decision]:
    """No events means that there is nothing to do. `search` lets a caller with a clock time placement."""
    if isinstance(command, Schedule):
        return run_round(state, now_s, search)
    return _DECIDERS[type(command)](state, command, now_s)


def _submit(state: RegionState, command: Submit, now_s: float) -> list[Decision]:
    if command.request_key is not None and (command.actor, command.request_key) in state.request_keys:
        return []
    if command.job in state.jobs:
        raise RefusedError("conflict", f"the id {command.job!r} is taken")
    applicant = resolve(state, command.spec)
    check_new_service(state, command.spec, applicant.account.path)
    most = state.config.policy.most_waiting_jobs
    tenant = applicant.account.path
    waiting = state.count_waiting(applicant.account)
    if waiting + (command.spec.array or 1) > most:
        raise RefusedError(
            "too_many_waiting", f"{tenant} has {waiting:,} jobs waiting, and the policy's limit is {most:,}"
        )
    if command.spec.kind == "slice" and state.slices.named(tenant, command.spec.name):
        raise RefusedError("conflict", f"name: {tenant} already has a slice called {command.spec.name}")
    if reason := why_never_admitted(state, applicant, command.spec):
        raise RefusedError(reason.code, reason.message)
    return [
        JobSubmitted(
            now_s,
            command.actor,
            command.job,
            command.spec,
            tenant,
            applicant.vendor,
            command.request_key,
            slice=applicant.slice.job.id if applicant.slice else None,
        )
    ]


def _change(state: RegionState, command: Change, now_s: float) -> list[Decision]:
    job, change = state.job(command.job), command.change
    if job.outcome is not None:
        raise RefusedError("conflict", f"job {job.spec.name} has already ended: {job.outcome}")
    if change.gpus is not None:
        check_resize(state, job, change.gpus)
    events = change_service(state, job, command, now_s)
    if change.priority is None and change.suspended is None and change.gpus is None:
        return events
    # Recorded even if it changes nothing now: an earlier command of the same record may have.
    return [*events, JobChanged(now_s, command.actor, job.id, change.priority, change.suspended, change.gpus)]


def _cancel(state: RegionState, command: Cancel, now_s: float) -> list[Decision]:
    job = state.job(command.job)
    if job.outcome in ("succeeded", "failed"):
        raise RefusedError("conflict", f"job {job.spec.name} has already ended: {job.outcome}")
    return [] if job.outcome else [JobCancelled(now_s, command.actor, job.id)]


_DECIDERS: dict[type, Callable[[RegionState, Any, float], list[Decision]]] = {
    Submit: _submit,
    Change: _change,
    Cancel: _cancel,
    commands.Configure: operations.configure,
    commands.Drain: operations.drain,
    commands.SetSilent: operations.set_silent,
    commands.DeclareLost: operations.declare_lost,
    commands.IssueToken: operations.issue_token,
    commands.RevokeToken: operations.revoke_token,
    commands.ReportFabric: driving.report,
    commands.Finalise: operations.finalise,
}
