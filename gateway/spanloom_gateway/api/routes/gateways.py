"""The routes about the gateways themselves: failover, upgrades, metrics and probes."""

import asyncio
import time
from collections.abc import Iterable

from aiohttp import web
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.core.commands import DeclareLost
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_gateway.runtime.telemetry.gauges import tenant_gauges
from spanloom_schemas.api.failover import Finalised, Loss, LostJob, Processes
from spanloom_schemas.values import Document, Message

_STREAM_TIMEOUT_S = 2  # well inside a scrape's usual 10 s
ROUTES = RouteTable()


class LostQuery(Document, frozen=True):
    dry_run: bool = False


class ReadyQuery(Message, frozen=True):  # a prober may add parameters of its own
    local: bool = False


@ROUTES.add("GET", "/v1/gateways", Processes)
async def _processes(call: Call) -> web.Response:
    """List the live gateways, and each one's format."""
    return reply(call.gateway.processes())


@ROUTES.add("POST", "/v1/upgrade/finalise", Finalised)
async def _finalise(call: Call) -> web.Response:
    """Let the gateways write the newest format. After this, they cannot be rolled back."""
    return reply(await call.gateway.finalise(call.actor))


@ROUTES.add("POST", "/v1/clusters/{cluster}/lost", Loss, query=LostQuery)
async def _declare_lost(call: Call) -> web.Response:
    """Declare that nothing runs in a silent cluster. If something does, a job may run twice."""
    query, state, cluster = call.query(LostQuery), call.gateway.state, call.request.match_info["cluster"]
    jobs = [
        LostJob(attempt.job.id, attempt.job.spec.name, attempt.job.tenant)
        for attempt in state.attempts.values()
        if cluster in attempt.clusters and cluster not in attempt.gone
    ]
    command = DeclareLost(call.actor, cluster)
    if query.dry_run:
        decide(state, command, time.time())  # raises if it would be refused
    else:
        await call.gateway.execute(command)
    return reply(Loss(cluster, list(dict.fromkeys(jobs))))


class _Collected(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


@ROUTES.add("GET", "/metrics", "text/plain")
async def _metrics(call: Call) -> web.Response:
    """Prometheus metrics, which name no tenant or job."""
    lag = await _lag(call.gateway.log)
    await call.meter.pace()  # the stream answers many scrapes at once
    await call.gateway.log.wait_until_whole()
    log_gauges = [GaugeMetricFamily("spanloom_log_reachable", "1 if the stream answers.", lag is not None)]
    if lag is not None:
        log_gauges.append(GaugeMetricFamily("spanloom_log_lag_records", "Stored, but not yet applied.", lag))
    return _exposition(call, [*call.gateway.metrics.registry.collect(), *log_gauges])


@ROUTES.add("GET", "/v1/metrics", "text/plain", needs="auditor")
async def _tenant_metrics(call: Call) -> web.Response:
    """Prometheus metrics by tenant."""
    return _exposition(call, tenant_gauges(call.gateway.state))


async def _lag(log: Log) -> int | None:
    """Returns how many records are not applied yet. It asks the stream, since a stuck reader cannot tell."""
    try:
        log.connection.require()
        async with asyncio.timeout(_STREAM_TIMEOUT_S):
            stream = await log.connection.jetstream.stream_info(log.subjects.stream)
    except (UnavailableError, TimeoutError, *TRANSIENT_ERRORS):
        return None
    return max(stream.state.last_seq - log.fold.sequence, 0)


def _exposition(call: Call, metrics: Iterable[Metric]) -> web.Response:
    encode, content_type = choose_encoder(call.request.headers.get("Accept", ""))
    return web.Response(body=encode(_Collected(metrics)), headers={"Content-Type": content_type})


@ROUTES.add("GET", "/healthz", "text/plain")
async def _liveness(call: Call) -> web.Response:
    """Answers while the process runs."""
    return web.Response(text="ok\n")


@ROUTES.add("GET", "/readyz", "text/plain", query=ReadyQuery)
async def _readiness(call: Call) -> web.Response:
    """Answers 200 while the region can decide and write. With `local`, while this gateway can serve."""
    call.gateway.require_ready(is_local=call.query(ReadyQuery).local)
    return web.Response(text="ok\n")
