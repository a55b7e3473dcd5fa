"""Publishes observations to the log in order, in batches, one batch at a time, retrying without limit."""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable

import msgspec
import nats.errors
from nats.aio.client import Client

from spanloom_schemas.log.observations import CheckpointSaved, Observation, ObservationBatch, ReadinessChanged
from spanloom_schemas.log.packing import FORMAT_VERSION, MAX_MESSAGE_BYTES

_log = logging.getLogger(__name__)

_MAX_BATCH_BYTES = MAX_MESSAGE_BYTES // 2
_MAX_BATCH_EVENTS = 256  # the gateway applies a batch without yielding
_ACK_TIMEOUT_S = 3
_FIRST_RETRY_S, _MAX_RETRY_S = 0.02, 0.5
_WARN_AFTER_S = 10  # at start-up the stream often appears a moment after the edge
# A part makes only a handful of observations, except for checkpoints and readiness. Past this backlog, a
# part's newer one replaces its older one, so an outage of any length fits in memory.
_MAX_BACKLOG = 4096


class Outbox:
    def __init__(
        self, subject: str, session: str, on_stored: Callable[[ObservationBatch, int], None]
    ) -> None:
        self._subject, self._session, self._on_stored = subject, session, on_stored
        self._waiting: OrderedDict[Hashable, Observation] = OrderedDict()
        self._in_flight: ObservationBatch | None = None  # outlives a connection, to be sent again unchanged
        self._serials, self._counters = itertools.count(), itertools.count(1)
        self._busy, self._idle = asyncio.Event(), asyncio.Event()

    def add(self, observation: Observation) -> None:
        if len(self._waiting) >= _MAX_BACKLOG and (key := _replacement_key(observation)):
            self._waiting.pop(key, None)
            self._waiting[key] = observation
        else:
            self._waiting[next(self._serials)] = observation
        self._idle.clear()
        self._busy.set()

    async def emptied(self) -> None:
        await self._idle.wait()

    async def deliver(self, client: Client) -> None:
        """Publishes the queued observations until cancelled."""
        while True:
            if self._in_flight is None and not self._waiting:
                self._idle.set()
                self._busy.clear()
                await self._busy.wait()
            batch = self._in_flight = self._in_flight or self._next_batch()
            sequence = await self._store(client, batch)
            self._in_flight = None
            self._on_stored(batch, sequence)

    def _next_batch(self) -> ObservationBatch:
        events = list(itertools.islice(self._waiting.values(), _MAX_BATCH_EVENTS))
        while len(events) > 1 and len(msgspec.json.encode(events)) > _MAX_BATCH_BYTES:
            del events[len(events) // 2 :]
        for _ in events:
            self._waiting.popitem(last=False)
        return ObservationBatch(FORMAT_VERSION, self._session, next(self._counters), time.time(), events)

    async def _store(self, client: Client, batch: ObservationBatch) -> int:
        payload, headers = msgspec.json.encode(batch), {"Nats-Msg-Id": f"{batch.session}.{batch.counter}"}
        pause_s, warn_at_s = _FIRST_RETRY_S, time.monotonic() + _WARN_AFTER_S
        stream = client.jetstream(timeout=_ACK_TIMEOUT_S)
        while True:
            try:
                if client.is_connected:  # or copies would pile up in the client's buffer
                    return (await stream.publish(self._subject, payload, headers=headers)).seq
            except (nats.errors.Error, OSError) as error:
                if time.monotonic() > warn_at_s:
                    warn_at_s = time.monotonic() + 6 * _WARN_AFTER_S
                    _log.warning(
                        "still trying to publish on %s (%s): check that a gateway has made the region's "
                        "stream, and that this edge may publish to it",
                        self._subject,
                        error,
                    )
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MAX_RETRY_S)


def _replacement_key(observation: Observation) -> Hashable | None:
    if isinstance(observation, CheckpointSaved):
        return observation.attempt, observation.final, observation.path is None
    return observation.attempt if isinstance(observation, ReadinessChanged) else None
