"""The routes that Prometheus scrapes."""

import asyncio
from collections.abc import Iterable

from aiohttp import web
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from spanloom_gateway.api.calls import Call, Route
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_gateway.runtime.telemetry.gauges import tenant_gauges

_STREAM_TIMEOUT_S = 2  # well inside a scrape's usual 10 s


class _Collected(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


async def _metrics(call: Call) -> web.Response:
    lag = await _lag(call.gateway.log)
    of_log = [GaugeMetricFamily("spanloom_log_reachable", "1 if the stream answers.", lag is not None)]
    if lag is not None:
        of_log.append(GaugeMetricFamily("spanloom_log_lag_records", "Stored, but not yet applied.", lag))
    return _exposed(call, [*call.gateway.metrics.registry.collect(), *of_log])


async def _tenant_metrics(call: Call) -> web.Response:
    return _exposed(call, tenant_gauges(call.gateway.state))


async def _lag(log: Log) -> int | None:
    """Asks the stream itself, since a reader that is stuck cannot tell how far behind it is."""
    try:
        log.connection.require()
        async with asyncio.timeout(_STREAM_TIMEOUT_S):
            stream = await log.connection.jetstream.stream_info(log.subjects.stream)
    except (UnavailableError, TimeoutError, *TRANSIENT_ERRORS):
        return None
    return max(stream.state.last_seq - log.fold.sequence, 0)


def _exposed(call: Call, metrics: Iterable[Metric]) -> web.Response:
    encode, content_type = choose_encoder(call.request.headers.get("Accept", ""))
    return web.Response(body=encode(_Collected(metrics)), headers={"Content-Type": content_type})


ROUTES = (
    Route("GET", "/metrics", _metrics, "Prometheus metrics, which name no tenant or job.", "text/plain"),
    Route(
        "GET", "/v1/metrics", _tenant_metrics, "Prometheus metrics by tenant.", "text/plain", needs="auditor"
    ),
)
