"""Receives and answers edges' heartbeats, and records in the log which clusters are silent.

An empty answer promises that the cluster's silence will not be counted from before that heartbeat. An edge
relies on it to stop a job that set `lost_after_s` before that job is placed again.
"""

import asyncio
import contextlib
import logging
import math
import time

import msgspec
from nats.aio.msg import Msg

from spanloom_gateway.core.commands import SetSilent
from spanloom_gateway.runtime.edges.assignments import AssignmentPublisher
from spanloom_gateway.runtime.leader.decider import Decider
from spanloom_gateway.runtime.log.connection import RETRY_AFTER_S, TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_gateway.runtime.process.tasks import wait_for_event
from spanloom_schemas.values import Message
from spanloom_schemas.wire.assignments import Heartbeat

# An inbox, or NATS's stand-in for one in another account. An answer sent elsewhere could land in the log.
INBOX_PREFIXES = ("_INBOX", "_R_.")
_PAUSED_IF_LATE_S = 1.0

_logger = logging.getLogger(__name__)


class _Versioned(Message, frozen=True):
    """The one field that a heartbeat of any format has."""

    format: int


class Liveness:
    """Records in the log when a cluster falls silent or is heard again.

    Silence counts only while the gateway could have heard, so its own outage is not held against a cluster.
    """

    def __init__(self, log: Log, decider: Decider) -> None:
        self._log = log
        self._decider = decider
        self._config = log.fold.state.config
        self._joined_s: dict[str, float] = {}  # when each current cluster joined the region
        self._heard_s: dict[str, float] = {}
        self._reported: dict[str, int] = {}
        self._silence_pending: set[str] = set()  # clusters whose silence may be on its way to the log
        self._listening_since_s = math.inf
        self._wake = asyncio.Event()
        log.on_applied.append(self._track_config)
        log.connection.on_reconnect.append(self._restart_listening)

    def on_heartbeat(self, cluster: str, heartbeat: Heartbeat) -> None:
        self._heard_s[cluster] = time.monotonic()
        self._reported[cluster] = heartbeat.reported
        if not self.is_heard(cluster):
            self._wake.set()

    def is_heard(self, cluster: str) -> bool:
        """Returns whether the cluster is not silent, and no record of its silence is in flight."""
        return cluster not in self._log.fold.state.silent and cluster not in self._silence_pending

    def unready(self) -> list[str]:
        """Returns the clusters that are silent, or whose hardware report is not yet applied."""
        fold = self._log.fold
        return [
            cluster
            for cluster in self._joined_s
            if self._reported.get(cluster, math.inf) > fold.sequence or cluster in fold.state.silent
        ]

    async def run(self) -> None:
        """Records changes of liveness for one term of leadership."""
        self._silence_pending.clear()
        self._track_config()
        self._restart_listening()
        while True:
            await self._log.connection.wait_until_up()
            if self._transitions():
                await self._record_transitions()
                await asyncio.sleep(RETRY_AFTER_S)
            else:
                await self._wait_until_due()

    async def _wait_until_due(self) -> None:
        silent = self._log.fold.state.silent
        due_s = min((self._due_s(name) for name in self._joined_s if name not in silent), default=math.inf)
        await wait_for_event(self._wake, None if due_s == math.inf else due_s - time.monotonic())
        if time.monotonic() > due_s + _PAUSED_IF_LATE_S:
            self._restart_listening()

    def _track_config(self) -> None:
        config = self._log.fold.state.config
        if config is not self._config:
            self._config, now_s = config, time.monotonic()
            self._joined_s = {name: self._joined_s.get(name, now_s) for name in config.clusters}
            # A cluster that has left must report again if it comes back.
            self._reported = {name: at for name, at in self._reported.items() if name in self._joined_s}
            self._wake.set()

    def _restart_listening(self) -> None:
        self._listening_since_s = time.monotonic()

    def _due_s(self, cluster: str) -> float:
        expected_since_s = max(self._joined_s[cluster], self._listening_since_s)
        return max(self._alive_until_s(cluster), expected_since_s + self._config.policy.silent_after_s)

    def _alive_until_s(self, cluster: str) -> float:
        return self._heard_s.get(cluster, -math.inf) + self._config.policy.silent_after_s

    def _transitions(self) -> list[SetSilent]:
        silent, now_s = self._log.fold.state.silent, time.monotonic()
        transitions = []
        for cluster in self._joined_s:
            if not self.is_heard(cluster) and now_s < self._alive_until_s(cluster):
                transitions.append(SetSilent(cluster, silent=False))
            elif cluster not in silent and now_s >= self._due_s(cluster):
                transitions.append(SetSilent(cluster, silent=True))
        return transitions

    async def _record_transitions(self) -> None:
        # Heartbeats may be waiting to be read, or the connection may be dead unnoticed.
        if not await self._log.connection.round_trip():
            self._restart_listening()
        with contextlib.suppress(UnavailableError):
            await asyncio.gather(*map(self._record, self._transitions()))

    async def _record(self, transition: SetSilent) -> None:
        if transition.silent:
            self._silence_pending.add(transition.cluster)
        await self._decider.execute(transition)
        self._silence_pending.discard(transition.cluster)


class Heartbeats:
    def __init__(self, log: Log, writer: Writer, publisher: AssignmentPublisher, liveness: Liveness) -> None:
        self._log = log
        self._writer = writer
        self._publisher = publisher
        self._liveness = liveness
        self.formats: dict[str, int] = {}  # the format that each cluster's edge writes
        self._unanswered: dict[str, str] = {}  # the latest reply subject, by cluster
        self._wake = asyncio.Event()

    async def listen(self) -> None:
        """Subscribes to heartbeats. Followers do too, so that they know the edges before they lead."""
        await self._log.connection.client.subscribe(self._log.subjects.heartbeats("*"), cb=self._on_message)

    async def answer(self) -> None:
        """Answers heartbeats for one term. An answer is a promise, so leadership is confirmed first."""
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
        """Returns an error if the edge's format is newer than the log's, so that it exits; else ""."""
        edge_format, log_format = self.formats[cluster], self._log.fold.state.log.format
        if edge_format <= log_format:
            return ""
        return (
            f"the edge of {cluster} writes format {edge_format}, but the region's log has format "
            f"{log_format}. Upgrade every gateway and run `spanloom finalise` first, or roll the edge back"
        )

    async def _on_message(self, message: Msg) -> None:
        cluster = message.subject.rpartition(".")[2]
        if cluster not in self._log.fold.state.config.clusters:
            if self._writer.leads:
                _logger.warning("an edge speaks for cluster %s, which the region does not list", cluster)
            return
        try:
            self.formats[cluster] = msgspec.json.decode(message.data, type=_Versioned).format
            if not self._refusal(cluster):
                self._dispatch(cluster, msgspec.json.decode(message.data, type=Heartbeat))
        except ValueError as error:
            _logger.warning("a heartbeat from cluster %s cannot be read: %s", cluster, error)
            return
        if self._writer.leads and message.reply.startswith(INBOX_PREFIXES):
            self._unanswered[cluster] = message.reply
            self._wake.set()

    def _dispatch(self, cluster: str, heartbeat: Heartbeat) -> None:
        self._liveness.on_heartbeat(cluster, heartbeat)
        if self._writer.leads:
            self._publisher.on_heartbeat(cluster, heartbeat)
