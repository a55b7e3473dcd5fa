"""The loop that decides. While one record is on its way, commands gather for the next: group commit."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable

from msgspec import Struct
from opentelemetry import trace

from spanloom_gateway.core.commands import Command, Configure, RefusedError, Schedule, Submit
from spanloom_gateway.core.decide import decide
from spanloom_gateway.core.rivalry import must_follow
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.wakeups import next_deadline_s
from spanloom_gateway.fold.fold import OPERATOR
from spanloom_gateway.runtime.leader.draft import Draft, TooLargeError, inseparable
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_gateway.runtime.process.tasks import TimeBudget, wait_for_event
from spanloom_gateway.runtime.telemetry.metrics import Metrics
from spanloom_schemas.log.decisions import Decision, GangPlaced, JobFailed, RegionConfigured
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.wire.tracing import inject_context

ANSWER_WITHIN_S = 10.0
UNSURE = "the change may still be recorded: send it again, with the same Idempotency-Key if it is a job"

_MAX_WAITING = 10_000
_MAX_PER_RECORD = 128
_FRUITLESS_ROUND_PAUSE_S = 1.0
_OVERSIZED = Reason("too_large", "its placement is too large for one record of the log; use fewer workers")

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
        self._scheduled_at = -1  # the sequence that the last round saw
        self._round_due_s: float | None = None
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
        """For one term of leadership. Raises DeposedError."""
        self._scheduled_at = -1
        try:
            while True:
                await self._log.connection.wait_until_up()
                for duty in self.before_deciding:
                    await duty()
                self._writer.check_fence()
                await self._commit()
                await asyncio.sleep(0)  # the answers go out before the next round holds the thread
                if not self._waiting:
                    self._log.fold.state.federation.refresh_indexes()
                    due_s = self._round_due_s
                    await wait_for_event(self._wake, None if due_s is None else due_s - time.time())
        finally:
            for request in (*self._taken, *self._waiting):
                if not request.answer.done():
                    request.answer.set_exception(UnavailableError(f"this gateway no longer leads; {UNSURE}"))
            self._taken.clear()
            self._waiting.clear()

    async def _commit(self) -> None:
        """Nothing is awaited between deciding and writing, so the record states truly what was read."""
        draft, now_s = Draft(self._writer.fits), time.time()
        # A round or a command in the same record would be decided on the configuration before it.
        if self._configuration_is_next():
            self._take_next(draft, now_s)
        if not draft.events:
            self._add_round(draft, now_s)
            self._add_commands(draft, now_s)
        if draft.events:
            with self._metrics.append_seconds.time():
                await self._writer.append(draft.events, draft.traces)
        for request in self._taken:
            if not request.answer.done():
                request.answer.set_result(None)
        self._taken.clear()

    def _add_round(self, draft: Draft, now_s: float) -> None:
        fold = self._log.fold
        if fold.sequence == self._scheduled_at and (self._round_due_s is None or now_s < self._round_due_s):
            return
        self._scheduled_at = fold.sequence
        # Unless a later deadline is found: neither a fault nor a deadline left unmet may spin the loop.
        self._round_due_s = now_s + _FRUITLESS_ROUND_PAUSE_S
        try:
            for group in inseparable(decide(fold.state, Schedule(), now_s, self._metrics.timed_search)):
                if not _add_group(draft, group, now_s):
                    break
            deadline_s = next_deadline_s(fold.state, now_s)
            if deadline_s is None or deadline_s > now_s:
                self._round_due_s = deadline_s
        except Exception:
            self._metrics.decide_errors.inc()
            _logger.exception("a scheduling round failed")

    def _add_commands(self, draft: Draft, now_s: float) -> None:
        """Few enough that applying them, and then answering them, each make a short turn."""
        budget = TimeBudget()
        for _ in range(min(len(self._waiting), _MAX_PER_RECORD)):
            if self._configuration_is_next() or not self._take_next(draft, now_s) or budget.is_spent:
                return

    def _configuration_is_next(self) -> bool:
        return bool(self._waiting) and isinstance(self._waiting[0].command, Configure)

    def _take_next(self, draft: Draft, now_s: float) -> bool:
        if taken := self._add_command(draft, self._waiting[0], now_s):
            self._taken.append(self._waiting.popleft())
        return taken

    def _add_command(self, draft: Draft, request: _Request, now_s: float) -> bool:
        """False if it must wait for the next record."""
        if request.answer.done():
            return True
        command = request.command
        try:
            events = decide_command(self._log.fold.state, command, now_s)
            if must_follow(events, draft.events):
                return False
            context = inject_context(request.span)
            traces = {command.job: context} if context and isinstance(command, Submit) else {}
            return not events or draft.add(events, traces)
        except RefusedError as error:
            request.answer.set_exception(error)
        except TooLargeError:
            request.answer.set_exception(RefusedError("too_large", "it is too large for a record of the log"))
        except Exception as error:
            self._metrics.decide_errors.inc()
            request.answer.set_exception(error)
        return True


def decide_command(state: RegionState, command: Command, now_s: float) -> list[Decision]:
    events = decide(state, command, now_s)
    if not events and isinstance(command, Configure) and command.actor == OPERATOR:
        # An edited file is recorded even if it was applied before, or the next start would see it as new.
        return [RegionConfigured(now_s, OPERATOR, command.config)]
    return events


def _add_group(draft: Draft, group: list[Decision], now_s: float) -> bool:
    """A gang that can never be recorded fails, or it would block every round."""
    try:
        return draft.add(group, {})
    except TooLargeError:
        jobs = [event.attempt.job for event in group if isinstance(event, GangPlaced)]
        draft.add([JobFailed(now_s, job, _OVERSIZED) for job in jobs], {})
        return False  # the rest of the round took that placement for granted
