"""The leader's loop: build a record, write it, answer its commands. Meanwhile more gather for the next."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from msgspec import Struct
from opentelemetry import trace

from spanloom_gateway.core.commands import Command, RefusedError
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.record import next_record
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_gateway.runtime.process.tasks import TimeBudget, wait_for_event
from spanloom_gateway.runtime.telemetry.metrics import Metrics
from spanloom_schemas.values import TraceContext
from spanloom_schemas.wire.tracing import inject_context

ANSWER_WITHIN_S = 10.0
UNSURE = "the change may still be recorded: send it again, with the same Idempotency-Key if it is a job"

_MAX_WAITING = 10_000

_logger = logging.getLogger(__name__)


class _Request(Struct, frozen=True):
    command: Command
    span: trace.Span
    answer: asyncio.Future[None]  # cancelled if nobody waits for it any longer


class Decider:
    def __init__(self, log: Log, writer: Writer, metrics: Metrics) -> None:
        self._log = log
        self._writer = writer
        self._metrics = metrics
        self.before_deciding: list[Callable[[], Awaitable[None]]] = []  # each may write a record of its own
        self._waiting: deque[_Request] = deque()
        self._taken: list[_Request] = []  # by the record in flight
        self._wake = asyncio.Event()
        log.on_applied.append(self._wake.set)

    async def execute(self, command: Command) -> None:
        """Returns once what the command decided is applied. Raises RefusedError or UnavailableError."""
        self._log.connection.require()
        if len(self._waiting) >= _MAX_WAITING:
            raise UnavailableError(f"{_MAX_WAITING} changes are waiting for the log; try again shortly")
        request = _Request(command, trace.get_current_span(), asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._wake.set()
        try:
            async with asyncio.timeout(ANSWER_WITHIN_S):
                await request.answer
        except TimeoutError:
            raise UnavailableError(f"the log did not answer in {ANSWER_WITHIN_S:g} s; {UNSURE}") from None

    async def run(self) -> None:
        """Decides for one term of leadership. Raises DeposedError."""
        memory = LeaderMemory()
        try:
            while True:
                await self._log.connection.wait_until_up()
                for hook in self.before_deciding:
                    await hook()
                self._writer.check_fence()
                await self._commit(memory)
                await asyncio.sleep(0)  # the answers go out before the next round holds the thread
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

    async def _commit(self, memory: LeaderMemory) -> None:
        # Nothing is awaited between deciding and writing, so the record states truly what was read.
        state, search = self._log.fold.state, self._metrics.timed_search
        proposal = next_record(
            state, memory, self._take(), time.time(), fits=self._writer.fits, search=search
        )
        while len(self._taken) > len(proposal.outcomes):
            self._waiting.appendleft(self._taken.pop())
        if proposal.round_error:
            self._metrics.decide_errors.inc()
            _logger.error("a scheduling round failed", exc_info=proposal.round_error)
        for request, error in zip(self._taken, proposal.outcomes, strict=True):
            if error is not None:
                self._metrics.decide_errors.inc(not isinstance(error, RefusedError))
                request.answer.set_exception(error)
        if proposal.events:
            with self._metrics.append_seconds.time():
                await self._writer.append(proposal.events, proposal.traces)
        for request in self._taken:
            if not request.answer.done():
                request.answer.set_result(None)
        self._taken.clear()

    def _take(self) -> Iterator[tuple[Command, TraceContext | None]]:
        """Yields the commands that someone still waits for, until deciding them has used up a turn."""
        budget = None
        while self._waiting and not (budget and budget.is_spent):
            request = self._waiting.popleft()
            if not request.answer.done():
                self._taken.append(request)
                yield request.command, inject_context(request.span)
                budget = budget or TimeBudget()  # only now, so that the round's time is not counted
