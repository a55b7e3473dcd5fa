"""Sends each edge's health monitor the faults that the log holds, and collects its live readings."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import get_args

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from spanloom_gateway.core.queries.health import logged_health
from spanloom_gateway.runtime.log.connection import REQUEST_TIMEOUT_S, TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.log import packing
from spanloom_schemas.wire.monitor import Fault, MonitorReply, MonitorRequest, ReadFailure, Target
from spanloom_schemas.wire.subjects import monitor_subject

_POLL_EVERY_S = 5


class MonitorPoller(Collector):
    """Polls the monitors, and exports the counters in their last replies to Prometheus."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._replies: dict[str, MonitorReply] = {}

    async def run(self) -> None:
        """Polls for one term. An edge cannot read the log, so a restarted one learns its faults here."""
        try:
            while True:
                self._replies = await ask_monitors(self._log)
                await asyncio.sleep(_POLL_EVERY_S)
        finally:
            self._replies = {}

    def collect(self) -> Iterator[Metric]:
        labels = ["cluster", "source"]
        reads = CounterMetricFamily("spanloom_telemetry_reads", "Reads of a health source.", labels=labels)
        failures = CounterMetricFamily(
            "spanloom_telemetry_failures", "Reads of a health source that failed.", labels=[*labels, "kind"]
        )
        unmatched = GaugeMetricFamily(
            "spanloom_telemetry_unmatched", "Readings in the last answer that name no node.", labels=labels
        )
        for cluster, reply in self._replies.items():
            for source in reply.sources:
                reads.add_metric([cluster, source.name], source.reads)
                unmatched.add_metric([cluster, source.name], source.unmatched)
                for kind in get_args(ReadFailure):
                    failures.add_metric([cluster, source.name, kind], source.failures.get(kind, 0))
        yield from (reads, failures, unmatched)


async def ask_monitors(log: Log) -> dict[str, MonitorReply]:
    """Returns the monitors' replies by cluster, leaving out those that fail or do not answer."""

    async def ask(cluster: str) -> MonitorReply | None:
        with contextlib.suppress(UnavailableError):
            return await ask_monitor(log, cluster)
        return None

    clusters = log.fold.state.config.clusters
    replies = zip(clusters, await asyncio.gather(*map(ask, clusters)), strict=True)
    return {cluster: reply for cluster, reply in replies if reply and not reply.error}


async def ask_monitor(
    log: Log, cluster: str, actor: str = "", *, inject: Fault | None = None, repair: Target | None = None
) -> MonitorReply:
    """Returns one monitor's reply, after any injection or repair. Raises UnavailableError."""
    log.connection.require()
    request = MonitorRequest(logged_health(log.fold.state, cluster), actor, inject, repair)
    subject, payload = monitor_subject(log.subjects, cluster), packing.pack(msgspec.json.encode(request))
    try:
        message = await log.connection.client.request(subject, payload, REQUEST_TIMEOUT_S)
        return msgspec.json.decode(message.data, type=MonitorReply)
    except (*TRANSIENT_ERRORS, ValueError, RecursionError) as error:
        raise UnavailableError(f"the edge of cluster {cluster} does not answer: {error}") from None
