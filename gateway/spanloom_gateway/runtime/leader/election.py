"""Leader election: a gateway follows the leader while it answers, and takes over when it does not.

The writer's fence keeps the log safe. These timeouts only decide when to try for it.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from nats.errors import NoRespondersError
from opentelemetry import trace

from spanloom_gateway.core.commands import Command
from spanloom_gateway.core.evolve.recovery import is_starting
from spanloom_gateway.runtime.leader.decider import ANSWER_WITHIN_S, UNSURE, Decider
from spanloom_gateway.runtime.leader.relay import probe_leader, relay, serve_followers
from spanloom_gateway.runtime.log.connection import RETRY_AFTER_S, TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import FirstDecisions, Writer
from spanloom_gateway.runtime.process.errors import DeposedError, UnavailableError
from spanloom_gateway.runtime.process.tasks import run_until_first_done
from spanloom_schemas.log.decisions import WriterResumed
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.wire.subjects import leader_subject

_PROBE_EVERY_S = 0.2
_PROBE_TIMEOUT_S = 1.0
# Counted, not timed, so that the follower's own pause is one miss however long it lasts.
_LEASE_MISSES = 2
_BACKOFF_WINDOW_S = 300.0
_MAX_DOUBLINGS = 4
_CATCH_UP_WITHIN_S = 1.0
_CHECK_EVERY_S = 0.5
_OUTAGE_S = 2.0
_LEADERLESS_AFTER_S = 5.0
_NO_LEADER = Reason("no_leader", "the leading gateway does not answer, and no other has taken over yet")

_logger = logging.getLogger(__name__)

LeaderLoop = Callable[[], Coroutine[Any, Any, None]]


class Leadership:
    """Alternates between following and leading, and routes each command to the current leader."""

    def __init__(self, log: Log, writer: Writer, decider: Decider, tracer: trace.Tracer) -> None:
        self._log = log
        self._writer = writer
        self._decider = decider
        self._tracer = tracer
        self._outages = OutageDetector(log, writer)
        decider.before_deciding.append(self._outages.record)
        self._deposed_s: deque[float] = deque(maxlen=_MAX_DOUBLINGS + 1)
        self._settled = asyncio.Event()  # set once this gateway has led, or has heard a leader
        self._leaders_trouble: Reason | None = None
        self._leader_heard_s = math.inf

    def trouble(self) -> Reason | None:
        """Returns what keeps the region's leader from its work, whichever gateway that is."""
        if self._writer.leads:
            return self._decider.trouble()
        is_leaderless = time.monotonic() > self._leader_heard_s + _LEADERLESS_AFTER_S
        return self._writer.trouble() or (_NO_LEADER if is_leaderless else self._leaders_trouble)

    async def run(self, first_decisions: FirstDecisions, loops: Sequence[LeaderLoop]) -> None:
        """Follows and leads for ever, running `loops` during each term.

        `first_decisions` go into the term's first record only if this gateway has never found a leader.
        """
        while True:
            await self._follow()
            await self._lead((lambda _: []) if self._settled.is_set() else first_decisions, loops)

    async def wait_until_settled(self) -> None:
        await self._settled.wait()

    async def execute(self, command: Command) -> None:
        """Has the leader decide a command, and waits until it applies here. Raises as the decider does."""
        if self._writer.leads:  # avoids a timer for most requests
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
        """Waits until every write that any gateway has acknowledged is applied here.

        It gives up quietly if the leader does not answer, since a stale read is better than none.
        """
        if self._writer.is_confirmed or not self._log.connection.client.is_connected:
            return
        with contextlib.suppress(DeposedError, *TRANSIENT_ERRORS):
            async with asyncio.timeout(_CATCH_UP_WITHIN_S):
                if self._writer.leads:
                    await self._writer.confirm()
                else:
                    leader = await probe_leader(self._log, _CATCH_UP_WITHIN_S)
                    await self._log.wait_for_sequence(leader.sequence)

    async def _follow(self) -> None:
        """Probes the leader until it is gone. NATS reports a dead leader at once, but not a hung one."""
        misses = 0
        while misses < self._lease_misses():
            await self._log.connection.wait_until_up()
            epoch = self._log.fold.epoch
            try:
                self._leaders_trouble = (await probe_leader(self._log, _PROBE_TIMEOUT_S)).trouble
            except NoRespondersError:
                return
            except TRANSIENT_ERRORS:
                is_leaders_fault = self._log.connection.client.is_connected and epoch == self._log.fold.epoch
                misses = misses + 1 if is_leaders_fault else 0
            else:
                misses, self._leader_heard_s = 0, time.monotonic()
                self._settled.set()
                self._log.fold.state.federation.refresh_indexes()
                await asyncio.sleep(_PROBE_EVERY_S)

    def _lease_misses(self) -> int:
        """Returns how many missed probes end a lease, doubling with each recent loss of leadership.

        Otherwise, if every first round outlasted the lease, gateways would depose each other for ever.
        """
        recent = sum(time.monotonic() < at_s + _BACKOFF_WINDOW_S for at_s in self._deposed_s)
        return _LEASE_MISSES << max(recent - 1, 0)

    async def _lead(self, first_decisions: FirstDecisions, loops: Sequence[LeaderLoop]) -> None:
        """Tries to take the fence, and if it does, leads until deposed."""
        log, epoch = self._log, self._log.fold.epoch + 1
        # Subscribe before taking the fence, or a gateway that reads the new epoch might find no leader.
        requests = await log.connection.client.subscribe(leader_subject(log.subjects, epoch))
        try:
            if await self._writer.take_fence(epoch, first_decisions):
                _logger.info("leading region %s from record %d", log.subjects.region, log.fold.sequence)
                self._settled.set()
                followers = serve_followers(requests, log, self._decider, self._tracer)
                core_loops = (self._outages.watch(), self._decider.run(), followers)
                await run_until_first_done(*core_loops, *(loop() for loop in loops))
        except DeposedError:
            self._deposed_s.append(time.monotonic())
            self._leaders_trouble, self._leader_heard_s = None, time.monotonic()
            _logger.warning("another gateway took over (epoch %d), so this one follows", log.fold.epoch)
        finally:
            with contextlib.suppress(*TRANSIENT_ERRORS):
                await requests.unsubscribe()


class OutageDetector:
    """Records when the leader was paused or cut off from the log, so that no gang times out for it.

    An outage is a gap between two confirmations by the stream. That covers a stream with no majority and a
    paused gateway, neither of which drops the connection.
    """

    def __init__(self, log: Log, writer: Writer) -> None:
        self._log = log
        self._writer = writer
        self._confirmed_s = time.monotonic()
        self._is_unrecorded = False

    async def watch(self) -> None:
        """Watches for outages during one term. The term's first record accounts for earlier ones."""
        self._confirmed_s, self._is_unrecorded = time.monotonic(), False
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            await self._check()

    async def record(self) -> None:
        """Waits out and records any outage. It runs before each round, so that no timeout comes first."""
        if time.monotonic() > self._confirmed_s + _OUTAGE_S:
            await self._check()
        if self._is_unrecorded:
            self._is_unrecorded = False
            if any(map(is_starting, self._log.fold.state.attempts.values())):
                await self._writer.append([WriterResumed(time.time())], {})

    async def _check(self) -> None:
        await self._writer.confirm()
        before_s, self._confirmed_s = self._confirmed_s, time.monotonic()
        self._is_unrecorded |= self._confirmed_s > before_s + _OUTAGE_S
