"""Turns heartbeats, which are not in the log, into verdicts of silence, which are."""

import asyncio
import contextlib
import math
import time

from spanloom_gateway.core.commands import SetSilent
from spanloom_gateway.runtime.leader.decider import Decider
from spanloom_gateway.runtime.log.connection import RETRY_AFTER_S
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_gateway.runtime.process.tasks import wait_for_event
from spanloom_schemas.wire.assignments import Heartbeat

_PAUSED_IF_LATE_S = 1.0


class Liveness:
    """Silence counts only while the gateway could have heard: its own outage is no cluster's fault."""

    def __init__(self, log: Log, decider: Decider) -> None:
        self._log = log
        self._decider = decider
        self._config = log.fold.state.config
        self._joined_s: dict[str, float] = {}  # of each cluster that the region now has
        self._heard_s: dict[str, float] = {}
        self._reported: dict[str, int] = {}
        self._accused: set[str] = set()  # a verdict of silence may be on its way to the log
        self._listening_since_s = math.inf
        self._wake = asyncio.Event()
        log.on_applied.append(self._follow_config)
        log.connection.on_reconnect.append(self._listen_afresh)

    def hear(self, cluster: str, heartbeat: Heartbeat) -> None:
        self._heard_s[cluster] = time.monotonic()
        self._reported[cluster] = heartbeat.reported
        if not self.is_heard(cluster):
            self._wake.set()

    def is_heard(self, cluster: str) -> bool:
        """A verdict is dated when it is decided, so a cluster is not heard while one may yet be recorded."""
        return cluster not in self._log.fold.state.silent and cluster not in self._accused

    def unready(self) -> list[str]:
        """The clusters that are silent, or whose hardware the gateway has yet to learn."""
        fold = self._log.fold
        return [
            cluster
            for cluster in self._joined_s
            if self._reported.get(cluster, math.inf) > fold.sequence or cluster in fold.state.silent
        ]

    async def run(self) -> None:
        """For one term of leadership."""
        self._accused.clear()
        self._follow_config()
        self._listen_afresh()
        while True:
            await self._log.connection.wait_until_up()
            if self._verdicts():
                await self._record_verdicts()
                await asyncio.sleep(RETRY_AFTER_S)
            else:
                await self._wait_until_due()

    async def _wait_until_due(self) -> None:
        silent = self._log.fold.state.silent
        due_s = min((self._due_s(name) for name in self._joined_s if name not in silent), default=math.inf)
        await wait_for_event(self._wake, None if due_s == math.inf else due_s - time.monotonic())
        if time.monotonic() > due_s + _PAUSED_IF_LATE_S:
            self._listen_afresh()

    def _follow_config(self) -> None:
        config = self._log.fold.state.config
        if config is not self._config:
            self._config, now_s = config, time.monotonic()
            self._joined_s = {name: self._joined_s.get(name, now_s) for name in config.clusters}
            # A cluster that has left must report again if it comes back.
            self._reported = {name: at for name, at in self._reported.items() if name in self._joined_s}
            self._wake.set()

    def _listen_afresh(self) -> None:
        self._listening_since_s = time.monotonic()

    def _due_s(self, cluster: str) -> float:
        expected_since_s = max(self._joined_s[cluster], self._listening_since_s)
        return max(self._alive_until_s(cluster), expected_since_s + self._config.policy.silent_after_s)

    def _alive_until_s(self, cluster: str) -> float:
        return self._heard_s.get(cluster, -math.inf) + self._config.policy.silent_after_s

    def _verdicts(self) -> list[SetSilent]:
        silent, now_s = self._log.fold.state.silent, time.monotonic()
        verdicts = []
        for cluster in self._joined_s:
            if not self.is_heard(cluster) and now_s < self._alive_until_s(cluster):
                verdicts.append(SetSilent(cluster, silent=False))
            elif cluster not in silent and now_s >= self._due_s(cluster):
                verdicts.append(SetSilent(cluster, silent=True))
        return verdicts

    async def _record_verdicts(self) -> None:
        # Heartbeats may be waiting to be read, or the connection may be dead unnoticed.
        if not await self._log.connection.answers():
            self._listen_afresh()
        with contextlib.suppress(UnavailableError):
            await asyncio.gather(*map(self._record, self._verdicts()))

    async def _record(self, verdict: SetSilent) -> None:
        if verdict.silent:
            self._accused.add(verdict.cluster)
        await self._decider.execute(verdict)
        self._accused.discard(verdict.cluster)
