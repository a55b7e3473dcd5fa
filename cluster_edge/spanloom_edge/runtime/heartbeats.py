"""Tells the gateway that the edge is alive and how far it has got, and hears its answers."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_edge.waiting import at_most
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.observations import ObservationBatch, SpineReported
from spanloom_schemas.wire.assignments import HEARTBEAT_INTERVAL_S, Heartbeat


class Heartbeats:
    def __init__(
        self, subject: str, session: str, core: Reconciler, fail: Callable[[Exception], None]
    ) -> None:
        self._subject, self._session, self._core, self._fail = subject, session, core, fail
        self.reported: int | None = None  # the log sequence of the hardware report
        self._due = asyncio.Event()

    def hasten(self) -> None:
        self._due.set()

    def note_stored(self, batch: ObservationBatch, sequence: int) -> None:
        if SpineReported in map(type, batch.events):  # the report's last event
            self.reported = sequence
            self.hasten()

    async def send(self, client: Client) -> None:
        """Each reply subject ends in the time of sending, so that a late answer confirms only that."""
        core, inbox = self._core, client.new_inbox()
        await client.subscribe(f"{inbox}.*", cb=self._take_answer)
        while True:
            self._due.clear()
            if self.reported is not None and client.is_connected:
                heartbeat = Heartbeat(
                    self._session, core.version, self.reported, incarnation=core.incarnation
                )
                reply = f"{inbox}.{int(time.monotonic() * 1000)}"
                await client.publish(self._subject, msgspec.json.encode(heartbeat), reply)
            await at_most(HEARTBEAT_INTERVAL_S, self._due.wait())

    async def _take_answer(self, message: Msg) -> None:
        if message.headers:  # the server's own word that nobody listens
            return
        if message.data:
            self._fail(InputError(message.data.decode(errors="replace")))
        elif (sent_ms := message.subject.rpartition(".")[2]).isdecimal():
            self._core.confirm(min(int(sent_ms) / 1000, time.monotonic()))
