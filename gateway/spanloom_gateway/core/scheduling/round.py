"""One round: move every gang on, mend what the hardware broke, start what fits, and grow what shrank."""

from spanloom_gateway.core.circuits.planning import plan_fabric
from spanloom_gateway.core.claims import move_claims_on
from spanloom_gateway.core.placement.search import Search
from spanloom_gateway.core.progress import progress
from spanloom_gateway.core.scheduling import repairs
from spanloom_gateway.core.scheduling.board import Board
from spanloom_gateway.core.scheduling.growth import grow_shrunken
from spanloom_gateway.core.scheduling.waiting import try_waiting_jobs
from spanloom_gateway.core.services.tending import retired_by, tend_services
from spanloom_gateway.core.slices.filling import fill_slices
from spanloom_gateway.core.slices.reshaping import grow_slices, shrink_slices
from spanloom_gateway.core.slices.retreat import retreats
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.trial import Trial
from spanloom_schemas.log.decisions import (
    BackOffEnded,
    Decision,
    GangAborted,
    GangCommitted,
    GangReleased,
    GangStopped,
    ReportsDated,
)

_MAX_STEPS = 128  # jobs moved on in one round. The rest stay due, so the next round follows at once.


def run_round(state: RegionState, now_s: float, search: Search) -> list[Decision]:
    due = state.agenda.due(now_s)
    steps = [event for job in due[:_MAX_STEPS] for event in progress(state, job, now_s)]
    moved_on = move_claims_on(state, now_s, search)
    busy = {*due, *(state.jobs[event.attempt.job] for event in moved_on)}
    steps += [*moved_on, ReportsDated(now_s)] if state.undated else moved_on
    steps += [*retreats(state, steps, now_s)]
    if state.unconfirmed:  # any job may be running already
        return steps
    steps += plan_fabric(state, now_s)
    tended = tend_services(state, now_s)
    busy |= retired_by(state, tended)
    with Trial() as trial:
        board = Board(state, now_s, search, trial, busy)
        for event in steps:
            if isinstance(event, GangStopped) and (attempt := state.attempts[event.attempt]).fault:
                repairs.repair_faulted(board, attempt)
        # A job that rejoins the queue does so before anything is placed, or others would take its place.
        # And commits alone free nothing: the queue can wait for the round that follows them.
        only_commits = bool(steps) and all(isinstance(event, GangCommitted) for event in steps)
        may_requeue = len(due) > _MAX_STEPS or any(_requeues_a_job(state, event) for event in steps)
        is_early = only_commits or bool(tended) or may_requeue
        if state.queue.takes_turn(now_s, is_early=is_early):
            repairs.shed_links(board)
            repairs.leave_drained(board)
            repairs.leave_throttled(board)
            shrink_slices(board)
            if not board.events and (not state.queue.line_of or try_waiting_jobs(board)):
                grow_slices(board)
                grow_shrunken(board)
            board.events += fill_slices(state, now_s, search, board.busy)
        return steps + board.events + tended


def _requeues_a_job(state: RegionState, event: Decision) -> bool:
    if isinstance(event, GangStopped):
        return state.attempts[event.attempt].all_gone  # its GPUs are free a round before it is released
    if isinstance(event, GangReleased):
        return event.ended_by != "finished"
    return isinstance(event, GangAborted | BackOffEnded)
