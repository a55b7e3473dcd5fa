"""Follows the leader while it answers, and takes its place when it does not.

Nothing here keeps the log safe: the fence does. These timeouts only say when to try for it.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from nats.errors import NoRespondersError
from opentelemetry import trace

from spanloom_gateway.core.commands import Command
from spanloom_gateway.core.evolve.recovery import is_starting
from spanloom_gateway.runtime.leader.decider import ANSWER_WITHIN_S, UNSURE, Decider
from spanloom_gateway.runtime.leader.relay import leaders_sequence, relay, serve_followers
from spanloom_gateway.runtime.log.connection import RETRY_AFTER_S, TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.errors import DeposedError, UnavailableError
from spanloom_gateway.runtime.process.tasks import run_until_first_done
from spanloom_schemas.log.decisions import Decision, WriterResumed
from spanloom_schemas.wire.subjects import leader_subject

_PROBE_EVERY_S = 0.2
_PROBE_TIMEOUT_S = 1.0
# Counted, not timed, so that a pause of the follower's own is one miss however long it is.
_LEASE_MISSES = 2
_WARY_FOR_S = 300.0
_MAX_DOUBLINGS = 4
_CATCH_UP_WITHIN_S = 1.0

_logger = logging.getLogger(__name__)

Duty = Callable[[], Coroutine[Any, Any, None]]


class Leadership:
    def __init__(self, log: Log, writer: Writer, decider: Decider, tracer: trace.Tracer) -> None:
        self._log = log
        self._writer = writer
        self._decider = decider
        self._tracer = tracer
        self._outages = OutageDetector(log, writer)
        decider.before_deciding.append(self._outages.record)
        self._deposed_s: deque[float] = deque(maxlen=_MAX_DOUBLINGS + 1)
        self._settled = asyncio.Event()  # it has led, or has heard a leader

    async def run(self, first_decisions: Callable[[float], list[Decision]], duties: Sequence[Duty]) -> None:
        """`first_decisions` are made only if no other gateway is found to lead. `duties` are a leader's."""
        while True:
            await self._follow()
            await self._lead((lambda _: []) if self._settled.is_set() else first_decisions, duties)

    async def wait_until_settled(self) -> None:
        await self._settled.wait()

    async def execute(self, command: Command) -> None:
        """Returns once what the command decided is applied here. Raises RefusedError or UnavailableError."""
        if self._writer.leads:  # spares most requests a timer
            return await self._decider.execute(command)
        try:
            async with asyncio.timeout(ANSWER_WITHIN_S):
                while not self._writer.leads:
                    self._log.connection.require()
                    with contextlib.suppress(NoRespondersError):
                        return await relay(self._log, command)
                    await asyncio.sleep(RETRY_AFTER_S)
        except TRANSIENT_ERRORS:
            raise UnavailableError(f"the leading gateway did not answer; {UNSURE}") from None
        return await self._decider.execute(command)

    async def catch_up(self) -> None:
        """Applies all that any gateway has acknowledged so far. If nobody can say how much that is, it
        gives up quietly: a read is better answered from the last state known than not at all."""
        if self._writer.is_confirmed or not self._log.connection.client.is_connected:
            return
        with contextlib.suppress(DeposedError, *TRANSIENT_ERRORS):
            async with asyncio.timeout(_CATCH_UP_WITHIN_S):
                if self._writer.leads:
                    await self._writer.confirm()
                else:
                    await self._log.wait_for_sequence(await leaders_sequence(self._log, _CATCH_UP_WITHIN_S))

    async def _follow(self) -> None:
        """Until the leader is gone. NATS says so at once if its process died, but not if it only hangs."""
        misses = 0
        while misses < self._lease_misses():
            await self._log.connection.wait_until_up()
            epoch = self._log.fold.epoch
            try:
                await leaders_sequence(self._log, _PROBE_TIMEOUT_S)
            except NoRespondersError:
                return
            except TRANSIENT_ERRORS:
                is_leaders_fault = self._log.connection.client.is_connected and epoch == self._log.fold.epoch
                misses = misses + 1 if is_leaders_fault else 0
            else:
                misses = 0
                self._settled.set()
                self._log.fold.state.federation.refresh_indexes()
                await asyncio.sleep(_PROBE_EVERY_S)

    def _lease_misses(self) -> int:
        """If every leader's first round outlasted the lease, gateways would depose each other for ever."""
        recent = sum(time.monotonic() < at_s + _WARY_FOR_S for at_s in self._deposed_s)
        return _LEASE_MISSES << max(recent - 1, 0)

    async def _lead(self, first_decisions: Callable[[float], list[Decision]], duties: Sequence[Duty]) -> None:
        """Until deposed, or not at all if another gets in first."""
        log, epoch = self._log, self._log.fold.epoch + 1
        # Before the fence, or a gateway that read of the new epoch might find nobody leading it.
        requests = await log.connection.client.subscribe(leader_subject(log.subjects, epoch))
        try:
            if await self._writer.take_fence(epoch, first_decisions):
                _logger.info("leading region %s from record %d", log.subjects.region, log.fold.sequence)
                self._settled.set()
                followers = serve_followers(requests, log, self._decider, self._tracer)
                own = (self._outages.watch(), self._decider.run(), followers)
                await run_until_first_done(*own, *(duty() for duty in duties))
        except DeposedError:
            self._deposed_s.append(time.monotonic())
            _logger.warning("another gateway took over (epoch %d), so this one follows", log.fold.epoch)
        finally:
            with contextlib.suppress(*TRANSIENT_ERRORS):
                await requests.unsubscribe()


_LOOK_EVERY_S = 0.5
_OUTAGE_S = 2.0


class OutageDetector:
    """An outage is a gap between the times when the stream is seen to work.

    That covers a stream with no majority and a paused gateway, neither of which drops the connection.
    """

    def __init__(self, log: Log, writer: Writer) -> None:
        self._log = log
        self._writer = writer
        self._seen_s = time.monotonic()
        self._is_unrecorded = False

    async def watch(self) -> None:
        """For one term of leadership, whose first record has made up for all before it."""
        self._seen_s, self._is_unrecorded = time.monotonic(), False
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            await self._look()

    async def record(self) -> None:
        """Comes before each record is decided. During an outage it waits, or a timeout would land later."""
        if time.monotonic() > self._seen_s + _OUTAGE_S:
            await self._look()
        if self._is_unrecorded:
            self._is_unrecorded = False
            if any(map(is_starting, self._log.fold.state.attempts.values())):
                await self._writer.append([WriterResumed(time.time())], {})

    async def _look(self) -> None:
        await self._writer.confirm()
        before_s, self._seen_s = self._seen_s, time.monotonic()
        self._is_unrecorded |= self._seen_s > before_s + _OUTAGE_S
