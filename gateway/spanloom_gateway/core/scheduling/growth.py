"""Grows elastic jobs back, into room that no waiting job could use."""

from spanloom_gateway.core.booking import Booking
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.job import Attempt
from spanloom_gateway.core.scheduling.board import Board, Ousting
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.reasons import Reason


def may_grow_at_s(state: RegionState, attempt: Attempt) -> float:
    assert attempt.run is not None
    return attempt.run.start_s + state.config.policy.grow_after_s


def grow_shrunken(board: Board) -> None:
    state = board.state
    for attempt in state.shrunken:
        if board.is_spent:
            return
        is_quiet = may_grow_at_s(state, attempt) <= board.now_s and attempt.job not in board.busy
        if (
            is_quiet
            and state.silent.isdisjoint(attempt.footprint.nodes)
            and (larger := _larger(board, attempt))
        ):
            reason = Reason("grown", f"grown from {attempt.gpus} to {larger.footprint.gpus} GPUs")
            board.relocate(Ousting(attempt, "resized", reason, larger))


def _larger(board: Board, attempt: Attempt) -> Booking | None:
    job = attempt.job
    account = board.state.accounts[job.tenant]
    # Growing is a restart, which less than a quarter more is not worth, unless it is the last.
    least = min(attempt.gpus + attempt.gpus // 4 + 1, job.spec.gpus)
    most = attempt.gpus + board.unkept_gpus
    if most < least:
        return None
    with board.once_vacated() as trial:
        trial.release(attempt.footprint)
        trial.charge(account, attempt.charge, -1)
        for gpus in sizes_to_try(job.sizes, least, most):
            found = board.book(account, resized(job.demand, gpus))
            if isinstance(found, Booking):
                return found
    return None
