"""Divides each run's time into a restart, work that is saved, and a last stretch that its end decides."""

from math import inf
from typing import Literal

from spanloom_gateway.core.state.gpu_time import accrue, cause_of
from spanloom_gateway.core.state.job import Attempt, Job, Run
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import has_work_to_lose, reports_nothing, saves_on_request
from spanloom_schemas.log.gpu_time import Cause, TimeAccount
from spanloom_schemas.log.observations import PartEnded


def run_began(state: RegionState, attempt: Attempt) -> None:
    job = attempt.job
    if attempt.run and _can_lose_work(job):
        attempt.run.redone_s = 0
        job.gpu_time.settled_s = state.ledger.now_s
        job.gpu_time.restarts_after = cause_of(job.runs[-2]) if len(job.runs) > 1 else None
    _count_gpus(state, attempt, attempt.gpus)


def restarted(state: RegionState, attempt: Attempt) -> None:
    """Counts the beginning of a later run as overhead. Call it once the restart's length can be known."""
    own = attempt.job.gpu_time
    if own.restarts_after and (run := attempt.run) and run.end_s is None:
        working_s = run.start_s + state.ledger.restart_s(attempt.job)
        _lose(state, attempt, working_s, "overhead", own.restarts_after)
        own.restarts_after = None


def saved(state: RegionState, attempt: Attempt, until_s: float = inf) -> None:
    """Keeps the run's work so far."""
    if attempt.job.gpu_time.settled_s is not None and attempt.run and attempt.run.end_s is None:
        restarted(state, attempt)
        amount, accounts = _settle(state, attempt, until_s)
        for account in accounts:
            account.saved += amount


def saved_for_stop(state: RegionState, attempt: Attempt) -> None:
    """A job stops working when it is asked to save."""
    if attempt.run and attempt.run.end_s is None and not attempt.job.gpu_time.saved_for_stop:
        saved(state, attempt, inf if attempt.asked_s is None else attempt.asked_s)
        attempt.job.gpu_time.saved_for_stop = attempt.asked_s is not None


def run_ended(state: RegionState, attempt: Attempt, run: Run) -> None:
    """Decides the run's last stretch. A cancel loses nothing, since nobody will do that work again."""
    job, own = attempt.job, attempt.job.gpu_time
    _count_gpus(state, attempt, -attempt.gpus)
    restarted(state, attempt)
    if own.settled_s is None or run.ended_by == "finished" or job.outcome == "cancelled":
        saved(state, attempt)
    elif own.saved_for_stop or _left_when_asked(attempt):
        saved_for_stop(state, attempt)
        _lose(state, attempt, inf, "overhead", cause_of(run))
    else:
        _lose(state, attempt, inf, "redone", cause_of(run))
    own.settled_s, own.saved_for_stop = None, False


def _can_lose_work(job: Job) -> bool:
    # A seal stands for the program, which a redacted export leaves out.
    has_program = has_work_to_lose(job) or job.submission.seal is not None
    return has_program and job.spec.kind != "slice" and job.membership.replica is None


def _left_when_asked(attempt: Attempt) -> bool:
    """Whether a job that saves on request went within its grace. It need not report that it has saved."""
    reports = attempt.gone.values()
    is_orderly = all(isinstance(each, PartEnded) and each.outcome != "lost" for each in reports)
    return attempt.asked_s is not None and is_orderly and saves_on_request(attempt.job)


def _count_gpus(state: RegionState, attempt: Attempt, gpus: int) -> None:
    job, ledger = attempt.job, state.ledger
    if job.is_charged:
        ledger.held_gpus += gpus
    for account in ledger.accounts_of(job, attempt.placement.model, state.jobs):
        accrue(account, ledger.now_s, ledger.idle_per_gpu_s)
        if job.spec.kind == "slice":
            account.unused_gpus += gpus
        elif job.gpu_time.settled_s is None:
            account.serving_gpus += gpus
        else:
            account.working_gpus += gpus
        if not job.is_charged:
            account.unused_gpus -= gpus


def _settle(state: RegionState, attempt: Attempt, until_s: float) -> tuple[float, list[TimeAccount]]:
    """Takes the run's unsettled time up to then. Returns its GPU-seconds, and the accounts to put them in."""
    job, ledger, from_s = attempt.job, state.ledger, attempt.job.gpu_time.settled_s
    assert from_s is not None
    job.gpu_time.settled_s = until_s = max(min(until_s, ledger.now_s), from_s)
    return attempt.gpus * (until_s - from_s), ledger.accounts_of(job, attempt.placement.model, state.jobs)


def _lose(
    state: RegionState, attempt: Attempt, until_s: float, kind: Literal["redone", "overhead"], cause: Cause
) -> None:
    own, run = attempt.job.gpu_time, attempt.run
    from_s = own.settled_s or 0
    amount, accounts = _settle(state, attempt, until_s)
    assert run is not None
    if kind == "redone":
        run.redone_s, run.is_unreported = (own.settled_s or 0) - from_s, reports_nothing(attempt)
    else:
        run.overhead_s += (own.settled_s or 0) - from_s
    for account in accounts if amount else ():
        losses = account.redone if kind == "redone" else account.overhead
        losses[cause] = losses.get(cause, 0) + amount
        if kind == "redone" and run.is_unreported:
            account.unreported += amount
