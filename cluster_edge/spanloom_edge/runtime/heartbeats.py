"""Sends heartbeats with the edge's version of the assignments, and records the gateway's answers."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_edge.waiting import wait_up_to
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

    def send_now(self) -> None:
        self._due.set()

    def note_stored(self, batch: ObservationBatch, sequence: int) -> None:
        if SpineReported in map(type, batch.events):  # the report's last event
            self.reported = sequence
            self.send_now()

    async def send(self, client: Client) -> None:
        """Sends heartbeats until cancelled. A reply's subject carries the send time that it confirms."""
        core, inbox = self._core, client.new_inbox()
        await client.subscribe(f"{inbox}.*", cb=self._on_answer)
        while True:
            self._due.clear()
            if self.reported is not None and client.is_connected:
                heartbeat = Heartbeat(
                    self._session, core.version, self.reported, incarnation=core.incarnation
                )
                reply = f"{inbox}.{int(time.monotonic() * 1000)}"
                await client.publish(self._subject, msgspec.json.encode(heartbeat), reply)
            await wait_up_to(HEARTBEAT_INTERVAL_S, self._due.wait())

    async def _on_answer(self, message: Msg) -> None:
        if message.headers:  # the server's "no responders" status
            return
        if message.data:
            self._fail(InputError(message.data.decode(errors="replace")))
        elif (sent_ms := message.subject.rpartition(".")[2]).isdecimal():
            self._core.confirm(min(int(sent_ms) / 1000, time.monotonic()))
