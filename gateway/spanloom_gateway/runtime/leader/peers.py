"""Discovers the region's live gateways from their beacons. No safety property depends on it."""

import asyncio
import contextlib
import logging
import time

import msgspec
from nats.aio.msg import Msg

from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.tasks import wait_for_event
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.wire.gateways import Beacon
from spanloom_schemas.wire.subjects import beacons_subject

_BEACON_EVERY_S = 0.5
_ALL_HEARD_AFTER_S = 1.5
_EXPIRES_AFTER_S = 5.0

_logger = logging.getLogger(__name__)


class Peers:
    def __init__(self, log: Log, writer: Writer, file_written_s: float) -> None:
        self._log = log
        self._writer = writer
        self._file_written_s = file_written_s
        self._heard: dict[str, tuple[float, Beacon]] = {}  # the last beacon and its time, by gateway
        self._listening_since_s = time.monotonic()
        self._beacon_due = asyncio.Event()
        log.connection.on_reconnect.append(self._restart_listening)

    def own_beacon(self) -> Beacon:
        epoch = self._log.fold.epoch if self._writer.leads else None
        return Beacon(self._writer.name, FORMAT_VERSION, self._file_written_s, epoch, self._log.archived)

    def others(self) -> list[Beacon]:
        oldest_s = time.monotonic() - _EXPIRES_AFTER_S
        self._heard = {name: heard for name, heard in self._heard.items() if heard[0] > oldest_s}
        return [beacon for _, beacon in self._heard.values()]

    async def wait_until_all_heard(self) -> None:
        """Waits until every live gateway has had time to send a beacon."""
        await asyncio.sleep(self._listening_since_s + _ALL_HEARD_AFTER_S - time.monotonic())

    async def run(self) -> None:
        """Sends and receives beacons. It starts before the log is read, so a starting gateway counts."""
        connection, subject = self._log.connection, beacons_subject(self._log.subjects)
        await connection.client.subscribe(subject, cb=self._on_beacon)
        self._restart_listening()
        while True:
            await connection.wait_until_up()
            with contextlib.suppress(*TRANSIENT_ERRORS):
                await connection.client.publish(subject, msgspec.json.encode(self.own_beacon()))
            await wait_for_event(self._beacon_due, _BEACON_EVERY_S)

    def _restart_listening(self) -> None:
        self._listening_since_s = time.monotonic()

    async def _on_beacon(self, message: Msg) -> None:
        try:
            beacon = msgspec.json.decode(message.data, type=Beacon)
        except ValueError as error:
            _logger.warning("a gateway's beacon cannot be read: %s", error)
            return
        if beacon.gateway == self._writer.name:
            return
        if all(known.gateway != beacon.gateway for known in self.others()):
            self._beacon_due.set()  # greets the newcomer
        self._heard[beacon.gateway] = (time.monotonic(), beacon)
