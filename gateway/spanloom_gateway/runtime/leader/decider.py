"""The leader's loop: build a record, write it, answer its commands. Meanwhile more gather for the next."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import chain

from msgspec import Struct
from opentelemetry import trace

from spanloom_gateway.core.commands import Change, Command, RefusedError, Submit
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.record import Proposal, next_record
from spanloom_gateway.runtime.leader.long_rounds import LongRounds
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_gateway.runtime.process.tasks import TimeBudget, run_until_first_done, wait_for_event
from spanloom_gateway.runtime.telemetry.metrics import Metrics
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.values import TraceContext
from spanloom_schemas.wire.tracing import inject_context

ANSWER_WITHIN_S = 10.0
UNSURE = "the change may still be recorded: send it again, with the same Idempotency-Key if it is a job"

_EXPIRE_EVERY_S = 0.1  # at most
_MAX_WAITING = 10_000
_MAX_FAILED_ROUNDS = 3  # in a row. A round that fails is tried again each second.
_LOG_FULL = Reason(
    "log_full",
    "NATS's store, or the disk under it, is full. Jobs run on and can be cancelled, but none is taken or "
    "started until it has room",
)

_logger = logging.getLogger(__name__)


class _Request(Struct, frozen=True):
    command: Command
    span: trace.Span
    answer: asyncio.Future[None]  # cancelled if nobody waits for it any longer
    due_s: float


class Decider:
    def __init__(self, log: Log, writer: Writer, metrics: Metrics) -> None:
        self._log = log
        self._writer = writer
        self._metrics = metrics
        self.before_deciding: list[Callable[[], Awaitable[None]]] = []  # each may write a record of its own
        self._waiting: deque[_Request] = deque()
        self._taken: list[_Request] = []  # by the record in flight
        self._wake = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None  # one for all the requests
        self._failed_rounds = 0
        self._rounds = LongRounds()
        self._is_forked = False
        log.on_applied.append(self._wake.set)
        log.reserve.on_restored.append(self._wake.set)

    def trouble(self) -> Reason | None:
        """Returns what keeps the leader from its work. Anyone may read it, so it names no job."""
        if unwritable := self._writer.trouble():
            return unwritable
        if self._failed_rounds >= _MAX_FAILED_ROUNDS:
            return Reason(
                "cannot_decide",
                f"the last {self._failed_rounds} scheduling rounds hit a fault in Spanloom, so no job starts "
                "or stops. The leading gateway's log has the traceback",
            )
        return _LOG_FULL if self._log.reserve.is_released else None

    async def execute(self, command: Command) -> None:
        """Returns once what the command decided is applied. Raises RefusedError or UnavailableError."""
        self._log.connection.require()
        if self._log.reserve.is_released and _adds_work(command):
            raise UnavailableError(_LOG_FULL.message)
        if len(self._waiting) >= _MAX_WAITING:
            raise UnavailableError(f"{_MAX_WAITING} changes are waiting for the log; try again shortly")
        loop = asyncio.get_running_loop()
        answer, due_s = loop.create_future(), loop.time() + ANSWER_WITHIN_S
        self._waiting.append(_Request(command, trace.get_current_span(), answer, due_s))
        self._expiry = self._expiry or loop.call_at(due_s, self._expire)
        self._wake.set()
        await answer

    def _expire(self) -> None:
        """Fails the requests that are overdue, and sets the timer for the oldest of the others."""
        loop, self._expiry = asyncio.get_running_loop(), None
        now_s, trouble = loop.time(), self._writer.trouble()
        delay = "a long scheduling round did not end" if self._is_forked else "the log did not answer"
        cause = trouble.message if trouble else f"{delay} in {ANSWER_WITHIN_S:g} s"
        for request in chain(self._taken, self._waiting):
            if request.due_s > now_s:
                self._expiry = loop.call_at(max(request.due_s, now_s + _EXPIRE_EVERY_S), self._expire)
                return
            if not request.answer.done():
                request.answer.set_exception(UnavailableError(f"{cause}; {UNSURE}"))

    async def run(self) -> None:
        """Decides for one term of leadership. Raises DeposedError."""
        memory, self._failed_rounds, with_round = LeaderMemory(), 0, True
        try:
            while True:
                await self._log.connection.wait_until_up()
                for hook in self.before_deciding:
                    await hook()
                await self._log.wait_until_whole()
                self._writer.check_fence()
                if memory.is_winding_down != self._log.reserve.is_released:
                    memory = LeaderMemory(is_winding_down=self._log.reserve.is_released)
                was_forked = await self._commit(memory, with_round=with_round)
                budget = TimeBudget()
                await asyncio.sleep(0)  # the answers go out before the next round holds the thread
                await budget.yield_if_spent()  # so that their time and the round's make no one long stall
                # A fork takes only one command, so those that waited for it go before the next round.
                with_round = not (was_forked and self._waiting)
                if not self._waiting:
                    self._log.fold.state.federation.refresh_indexes()
                    due_s = memory.next_round_s
                    await wait_for_event(self._wake, None if due_s is None else due_s - time.time())
        finally:
            for request in (*self._taken, *self._waiting):
                if not request.answer.done():
                    request.answer.set_exception(UnavailableError(f"this gateway no longer leads; {UNSURE}"))
            self._taken.clear()
            self._waiting.clear()

    async def _commit(self, memory: LeaderMemory, *, with_round: bool) -> bool:
        """Decides and writes one record, and returns whether that took a fork."""
        # Nothing is applied between deciding and writing, so the record states truly what was read.
        state, search, fits = self._log.fold.state, self._metrics.timed_search, self._writer.fits
        last_round = memory.round_version, memory.next_round_s
        now_s = time.time()
        decide = partial(
            next_record, state, memory, now_s=now_s, fits=fits, search=search, with_round=with_round
        )
        proposal = self._rounds.begin(state, memory, decide, self._take())
        was_forked = proposal is None
        if proposal is None:
            proposal = await self._wait_for_fork(memory, now_s)
        while len(self._taken) > len(proposal.outcomes):
            self._waiting.appendleft(self._taken.pop())
        self._report_faults(proposal, has_round=last_round != (memory.round_version, memory.next_round_s))
        for request, error in zip(self._taken, proposal.outcomes, strict=True):
            if error is not None:
                self._metrics.decide_errors.inc(not isinstance(error, RefusedError))
                if not request.answer.done():
                    request.answer.set_exception(error)
        if proposal.events:
            with self._metrics.append_seconds.time():
                await self._writer.append(proposal.events, proposal.traces)
        for request in self._taken:
            if not request.answer.done():
                request.answer.set_result(None)
        self._taken.clear()
        return was_forked

    async def _wait_for_fork(self, memory: LeaderMemory, began_s: float) -> Proposal:
        """Returns what the fork decided, dated now. Raises DeposedError, and then ends the fork."""

        async def finish() -> Proposal:
            decided = await self._rounds.finish(self._log.fold.state, memory)
            await self._log.connection.wait_until_up()
            decided.postpone(max(time.time() - began_s, 0))
            return decided

        self._is_forked = True
        try:
            with self._log.paused():
                proposal = await run_until_first_done(finish(), self._writer.wait_for_rival()) or Proposal()
        finally:
            self._is_forked = False
        if not proposal.events:
            # With no write to wait for, the next round would run before the entries that have gathered.
            await self._log.catch_up()
            self._writer.check_fence()
        return proposal

    def _report_faults(self, proposal: Proposal, *, has_round: bool) -> None:
        for job, error in proposal.job_errors.items():
            self._metrics.job_faults.inc()
            _logger.error(
                "deciding for job %s hit a fault, so it fails", job, exc_info=error, extra={"job": job}
            )
        if proposal.round_error:
            self._failed_rounds += 1
            self._metrics.decide_errors.inc()
            _logger.error("a scheduling round failed", exc_info=proposal.round_error)
        elif has_round:
            self._failed_rounds = 0

    def _take(self) -> Iterator[tuple[Command, TraceContext | None]]:
        """Yields the commands that someone still waits for, until deciding them has used up a turn."""
        budget = None
        while self._waiting and not (budget and budget.is_spent):
            request = self._waiting.popleft()
            if not request.answer.done():
                self._taken.append(request)
                yield request.command, inject_context(request.span)
                budget = budget or TimeBudget()  # only now, so that the round's time is not counted


def _adds_work(command: Command) -> bool:
    if isinstance(command, Change):
        return command.change not in (JobChange(suspended=True), JobChange(replicas=0))
    return isinstance(command, Submit)
