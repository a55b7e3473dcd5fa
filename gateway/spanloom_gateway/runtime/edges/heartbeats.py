"""Hears the edges' heartbeats, and answers them.

An empty answer is a promise: the cluster's silence will not be counted from any earlier than this heartbeat.
An edge relies on it to stop a job that set `lost_after_s` before that job is placed again.
"""

import asyncio
import contextlib
import logging

import msgspec
from nats.aio.msg import Msg

from spanloom_gateway.runtime.edges.assignments import AssignmentPublisher
from spanloom_gateway.runtime.edges.liveness import Liveness
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.tasks import wait_for_event
from spanloom_schemas.values import Message
from spanloom_schemas.wire.assignments import Heartbeat

# An inbox, or NATS's stand-in for one in another account. An answer sent elsewhere could land in the log.
_INBOXES = ("_INBOX", "_R_.")

_logger = logging.getLogger(__name__)


class _Versioned(Message, frozen=True):
    """All that a heartbeat of any version is sure to say."""

    format: int


class Heartbeats:
    def __init__(self, log: Log, writer: Writer, assigner: AssignmentPublisher, liveness: Liveness) -> None:
        self._log = log
        self._writer = writer
        self._assigner = assigner
        self._liveness = liveness
        self.formats: dict[str, int] = {}  # that each cluster's edge writes
        self._unanswered: dict[str, str] = {}  # the latest reply subject, by cluster
        self._wake = asyncio.Event()

    async def listen(self) -> None:
        """Followers listen too, so that they know the edges before they lead."""
        await self._log.connection.client.subscribe(self._log.subjects.heartbeats("*"), cb=self._hear)

    async def answer(self) -> None:
        """A leader's duty. It makes sure that it leads, for a deposed one could promise nothing."""
        self._unanswered.clear()
        while True:
            await wait_for_event(self._wake, None)
            await self._writer.confirm()
            unanswered, self._unanswered = self._unanswered, {}
            answers = {
                inbox: refusal.encode()
                for cluster, inbox in unanswered.items()
                if (refusal := self._refusal(cluster)) or self._liveness.is_heard(cluster)
            }
            for inbox, answer in answers.items():
                with contextlib.suppress(*TRANSIENT_ERRORS):
                    await self._log.connection.client.publish(inbox, answer)

    def _refusal(self, cluster: str) -> str:
        """The fold sets its reports aside. It must end, so that its next life makes them all again."""
        own, final = self.formats[cluster], self._log.fold.state.log.format
        if own <= final:
            return ""
        return (
            f"the edge of {cluster} writes format {own}, but the region's log has format {final}. Upgrade "
            "every gateway and run `spanloom finalise` first, or roll the edge back"
        )

    async def _hear(self, message: Msg) -> None:
        cluster = message.subject.rpartition(".")[2]
        if cluster not in self._log.fold.state.config.clusters:
            if self._writer.leads:
                _logger.warning("an edge speaks for cluster %s, which the region does not list", cluster)
            return
        try:
            self.formats[cluster] = msgspec.json.decode(message.data, type=_Versioned).format
            if not self._refusal(cluster):
                self._take(cluster, msgspec.json.decode(message.data, type=Heartbeat))
        except ValueError as error:
            _logger.warning("a heartbeat from cluster %s cannot be read: %s", cluster, error)
            return
        if self._writer.leads and message.reply.startswith(_INBOXES):
            self._unanswered[cluster] = message.reply
            self._wake.set()

    def _take(self, cluster: str, heartbeat: Heartbeat) -> None:
        self._liveness.hear(cluster, heartbeat)
        if self._writer.leads:
            self._assigner.hear(cluster, heartbeat)
