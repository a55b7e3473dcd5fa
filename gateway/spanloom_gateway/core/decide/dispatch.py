"""Sends each command to its handler, which returns the events that would carry it out."""

from collections.abc import Callable
from typing import Any

from spanloom_gateway.core import commands
from spanloom_gateway.core.decide import circuits
from spanloom_gateway.core.decide.handlers import calendar, jobs, region, sessions
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.round import run_round
from spanloom_gateway.core.placement.search import Search, find_placement
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import Decision
from spanloom_schemas.log.formats import first_too_new
from spanloom_schemas.log.packing import FORMAT_VERSION

_HANDLERS: dict[type, Callable[[RegionState, Any, float], list[Decision]]] = {
    commands.Submit: jobs.submit,
    commands.Change: jobs.change,
    commands.Cancel: jobs.cancel,
    commands.OpenSession: sessions.open_session,
    commands.Fail: jobs.fail,
    commands.Configure: region.configure,
    commands.Drain: region.drain,
    commands.Trust: region.trust,
    commands.AddEntry: calendar.add,
    commands.CancelEntry: calendar.cancel,
    commands.SetSilent: region.set_silent,
    commands.DeclareLost: region.declare_lost,
    commands.IssueToken: region.issue_token,
    commands.RenewToken: region.renew_token,
    commands.RevokeToken: region.revoke_token,
    commands.Finalise: region.finalise,
    commands.ReportFabric: circuits.report_fabric,
}


def decide(
    state: RegionState,
    command: commands.Command,
    now_s: float,
    memory: LeaderMemory | None = None,
    search: Search = find_placement,
) -> list[Decision]:
    """Returns the command's events, or raises RefusedError. It leaves the state as it was.

    Only a round uses the rest: without `memory` it decides as a new leader would, and `search` lets a
    caller with a clock time each placement.
    """
    if isinstance(command, commands.Schedule):
        events = run_round(state, memory or LeaderMemory(), now_s, search)
    else:
        events = _HANDLERS[type(command)](state, command, now_s)
    if events and state.log.format < FORMAT_VERSION:
        _require_format(events, state.log.format)
    return events


def _require_format(events: list[Decision], log_format: int) -> None:
    """Refuses what a gateway that is rolled back could not read. A round must check for itself first."""
    if too_new := first_too_new(events, log_format):
        name, needed = too_new
        raise commands.RefusedError(
            "conflict",
            f"{name} needs format {needed} of the log, which still has format {log_format}. Once every "
            "gateway is upgraded, run `spanloom finalise`",
        )
