"""Learns how each job saves from its polls and reports, and times its saves and restarts."""

from spanloom_gateway.core.evolve import gpu_time
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import (
    answers_requests,
    save_interval_s,
    update_unsaved_since,
)
from spanloom_schemas.log.decisions import ReportsDated

_SAME_SAVE_S = 5  # several ranks may each report one checkpoint


def polled(state: RegionState, attempt: Attempt) -> None:
    """A run first polls once it has loaded its checkpoint, which times its restart."""
    if attempt.run and not attempt.polls and len(attempt.job.runs) > 1:
        attempt.is_restarting = True
        state.attempts.undated.setdefault(attempt, False)
    attempt.polls = True
    attempt.job.saving.answers |= attempt.run is not None
    update_unsaved_since(attempt)


def acknowledged(attempt: Attempt) -> None:
    attempt.job.saving.answers, attempt.job.saving.overran = True, False
    update_unsaved_since(attempt)


def overran_its_grace(attempt: Attempt) -> None:
    """A job that was taken to answer, and did not, counts as one that cannot until it next does."""
    attempt.job.saving.overran = answers_requests(attempt.job)
    attempt.asked_s = None


def released(attempt: Attempt, at_s: float) -> None:
    if attempt.asked_s is not None and attempt.run and attempt.run.ended_by != "finished":
        attempt.job.saving.overran = False  # it left in time
        # A run that was stopped before its first poll had nothing to save, so it times nothing.
        if attempt.polls or attempt.job.spec.checkpoint_on_request:
            attempt.job.saving.save_s = at_s - attempt.asked_s


def reports_dated(state: RegionState, event: ReportsDated) -> None:
    """Gives the gateway's time to checkpoints, polls and throttling, which edges report with none."""
    for attempt, has_saved in state.attempts.undated.items():
        if attempt.is_restarting and attempt.run:
            attempt.is_restarting, attempt.job.saving.restart_s = False, event.at_s - attempt.run.start_s
            gpu_time.restarted(state, attempt)
        if has_saved:
            _saved_at(attempt, event.at_s)
            gpu_time.saved(state, attempt)
        if state.attempts.throttled.get(attempt, 0) is None:
            state.attempts.throttled[attempt] = event.at_s
    state.attempts.undated.clear()
    state.reports += 1


def _saved_at(attempt: Attempt, at_s: float) -> None:
    assert attempt.run is not None
    job, gap_s, expected_s = attempt.job, at_s - attempt.saved_s, save_interval_s(attempt.job)
    is_first = attempt.saved_s == attempt.run.start_s
    if expected_s is None or (not is_first and gap_s > _SAME_SAVE_S):
        job.saving.interval_s = max(gap_s, _SAME_SAVE_S)
    elif is_first and len(job.runs) > 1 and not attempt.polls:  # the restart is what made this one late
        job.saving.restart_s = max(gap_s - expected_s, 0)
    attempt.saved_s = at_s
    update_unsaved_since(attempt)
