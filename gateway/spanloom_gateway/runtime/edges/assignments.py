"""Publishes each edge's assignments, which are derived from the applied state alone."""

import asyncio
import logging
import time

from msgspec.structs import replace

from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.tasks import TimeBudget, wait_for_event
from spanloom_schemas.wire.assignments import Assignments, Heartbeat
from spanloom_schemas.wire.pages import SHARING_FORMAT, encode_pages

_PROJECTED_AT_ONCE = 256  # attempts

_logger = logging.getLogger(__name__)


class AssignmentPublisher:
    """Sends deltas without acknowledgements, and the whole state to an edge that has missed one."""

    def __init__(self, log: Log, writer: Writer) -> None:
        self._log = log
        self._writer = writer
        self._projection = Projection()
        self._sessions: dict[str, str] = {}  # the session in each cluster's last heartbeat
        self._versions: dict[str, int | None] = {}  # the version in each cluster's last heartbeat
        self._formats: dict[str, int] = {}  # the format in each cluster's last heartbeat
        self._needs_whole: set[str] = set()
        self._wake = asyncio.Event()
        log.on_applied.append(self._on_applied)
        log.connection.on_reconnect.append(self._resend_to_all)

    def on_heartbeat(self, cluster: str, heartbeat: Heartbeat) -> None:
        is_new = self._sessions.get(cluster) != heartbeat.session
        self._sessions[cluster], self._formats[cluster] = heartbeat.session, heartbeat.format
        # A busy edge lags but advances. One that has lost a message stays at the same version.
        before, sent = self._versions.get(cluster), self._projection.version(cluster)
        is_of_this_log = heartbeat.incarnation == self._log.fold.state.log.incarnation
        now = self._versions[cluster] = heartbeat.version if is_of_this_log else None
        is_catching_up = before is not None and now is not None and before < now < sent
        if is_new or not (now == sent or is_catching_up):
            self._needs_whole.add(cluster)
            self._wake.set()

    async def run(self) -> None:
        """Publishes assignments for one term of leadership. Raises DeposedError."""
        state = self._log.fold.state
        self._projection = Projection(self._log.fold.epoch, self._writer.name)
        state.attempts.changed.update(dict.fromkeys(state.attempts))
        self._resend_to_all()
        while True:
            await self._log.connection.wait_until_up()
            await self._writer.confirm()  # to an edge, a deposed leader's message looks like a rewound log
            if not self._log.is_midway:  # or else the record's end wakes this again
                budget = TimeBudget()
                for cluster, assignments in (await self._take_due(budget)).items():
                    await budget.yield_if_spent()
                    await self._publish(cluster, assignments, budget)
            await wait_for_event(self._wake, None)

    def _on_applied(self) -> None:
        if self._writer.leads:
            self._wake.set()
        else:
            self._log.fold.state.attempts.changed.clear()  # a new term starts from all attempts anyway

    def _resend_to_all(self) -> None:
        self._needs_whole.update(self._log.fold.state.config.clusters)
        self._wake.set()

    async def _take_due(self, budget: TimeBudget) -> dict[str, Assignments]:
        fold, now_s = self._log.fold, time.time()
        if len(fold.state.attempts.changed) > _PROJECTED_AT_ONCE:
            with self._log.paused():
                while self._projection.gather(fold.state, now_s, _PROJECTED_AT_ONCE):
                    await budget.yield_if_spent()
        due = self._projection.changes(fold.state, fold.sequence, now_s)
        for cluster in sorted(self._needs_whole):
            due[cluster] = self._projection.whole(fold.state, cluster, now_s)
        self._needs_whole.clear()
        return due

    async def _publish(self, cluster: str, assignments: Assignments, budget: TimeBudget) -> None:
        traces = self._log.fold.traces
        parts = [
            replace(part, trace=traces[part.attempt.job]) if part.attempt.job in traces else part
            for part in assignments.parts
        ]
        edge_format = self._formats.get(cluster, self._log.fold.state.log.format)
        try:
            for page in encode_pages(replace(assignments, parts=parts), shares=edge_format >= SHARING_FORMAT):
                await self._log.connection.client.publish(self._log.subjects.assignments(cluster), page)
                await budget.yield_if_spent()
        except TRANSIENT_ERRORS as error:
            _logger.warning("could not send cluster %s its assignments: %s", cluster, error)
