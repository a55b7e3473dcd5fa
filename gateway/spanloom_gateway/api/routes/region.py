"""The routes about the region: its hardware, tenants and configuration, its drains, and its health."""

import asyncio
import time
from functools import partial
from http import HTTPStatus

from aiohttp import web
from msgspec.structs import replace

from spanloom_gateway.api.auth.limits import Service
from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.api.routes.as_of import AsOf, is_now, query_as_of
from spanloom_gateway.api.routes.offload import answer
from spanloom_gateway.core.commands import Drain, RefusedError, Trust
from spanloom_gateway.core.queries.gpu_time import gpu_time_report
from spanloom_gateway.core.queries.health import alarms, health_view, offender
from spanloom_gateway.core.queries.region import drain_view, region_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.edges.monitors import ask_monitor, ask_monitors
from spanloom_schemas.api.console import Alarms
from spanloom_schemas.api.gpu_time import GpuTimeReport
from spanloom_schemas.api.health import Accepted, HealthView, Offender
from spanloom_schemas.api.region import ChangeReport, DrainChange, DrainView, RegionView, TenantTree
from spanloom_schemas.errors import InputError, describe_unknown, join_words, quote
from spanloom_schemas.parsing.documents import parse_json
from spanloom_schemas.spec.region import RegionChange
from spanloom_schemas.spec.region_checks import check_change
from spanloom_schemas.values import Document
from spanloom_schemas.wire.monitor import Fault, MonitorReply, Target

_DRAIN = "/v1/clusters/{cluster}/drain"
_MAX_REGION_BYTES = 16 * 1024 * 1024  # it names every node
_MONITORS = Service("monitors", places=4)
ROUTES = RouteTable()


class HealthQuery(AsOf, frozen=True):
    readings: bool = True  # whether to ask the edges for what the log does not hold


class ApplyQuery(Document, frozen=True):
    dry_run: bool = False


@ROUTES.add("GET", "/v1/region", RegionView, query=AsOf, needs="any", filtered=True)
async def _region(call: Call) -> web.Response:
    """Read the clusters and the spine, with use and health."""
    point = call.query(AsOf)
    trouble = call.gateway.trouble() if is_now(call, point) else None
    view = await query_as_of(call, point, partial(region_view, reader=call.reader))
    return reply(replace(view, trouble=trouble))


@ROUTES.add("GET", "/v1/tenants", TenantTree, query=AsOf, needs="any", filtered=True)
async def _tenants(call: Call) -> web.Response:
    """Read the tenant tree, with its shares."""
    return reply(await query_as_of(call, call.query(AsOf), partial(tenant_tree, reader=call.reader)))


@ROUTES.add("GET", "/v1/gpu-time", GpuTimeReport, needs="any", filtered=True)
async def _gpu_time(call: Call) -> web.Response:
    """Read where GPU time went, in all and by tenant."""
    return reply(gpu_time_report(call.gateway.state, time.time(), call.reader))


@ROUTES.add("PUT", "/v1/region", ChangeReport, body=RegionChange, query=ApplyQuery)
async def _apply(call: Call) -> web.Response:
    """Replace the tenants, policy, storage, clusters and links, or say what that would do."""
    query, change = call.query(ApplyQuery), await _read_change(call.request)
    if change.name != (name := call.gateway.state.config.name):
        raise InputError(f"this gateway serves region {quote(name)}, not {quote(change.name)}")
    check_change(change)
    if query.dry_run:
        return reply(await call.gateway.changes.dry_run(change))
    # A caller that hangs up must not leave a change in the log that the local edges never hear of.
    return reply(await asyncio.shield(call.gateway.changes.apply(call.actor, change)))


async def _read_change(request: web.Request) -> RegionChange:
    try:
        return parse_json(await request.clone(client_max_size=_MAX_REGION_BYTES).read(), RegionChange)
    except web.HTTPRequestEntityTooLarge:
        raise RefusedError("too_large", f"a region may take {_MAX_REGION_BYTES} bytes at most") from None


@ROUTES.add("GET", _DRAIN, DrainView, needs="any", filtered=True)
async def _read_drain(call: Call) -> web.Response:
    """List drained nodes, and the jobs still on them."""
    return reply(drain_view(call.gateway.state, call.request.match_info["cluster"], call.reader))


@ROUTES.add("PATCH", _DRAIN, DrainView, body=DrainChange)
async def _change_drain(call: Call) -> web.Response:
    """Drain or undrain nodes, a domain or all."""
    cluster, change = call.request.match_info["cluster"], await call.body(DrainChange)
    await call.gateway.execute(
        Drain(call.actor, cluster, change.drained, change.domain or (), change.nodes or ())
    )
    return await _read_drain(call)


@ROUTES.add("GET", "/v1/health", HealthView, query=HealthQuery, needs="any", filtered=True)
async def _health(call: Call) -> web.Response:
    """List the unhealthy devices and links, and their jobs."""
    query, replies = call.query(HealthQuery), None
    if not is_now(call, query):
        return reply(await query_as_of(call, query, partial(health_view, replies=None, reader=call.reader)))
    if query.readings:
        async with call.meter.queued_for(_MONITORS):
            replies = await ask_monitors(call.gateway.log)
            await call.meter.pace()
    return reply(await answer(call, partial(health_view, replies=replies, reader=call.reader)))


@ROUTES.add("GET", "/v1/alarms", Alarms, query=AsOf, needs="any", filtered=True)
async def _alarms(call: Call) -> web.Response:
    """Count what is unwell."""
    point, view = call.query(AsOf), partial(alarms, reader=call.reader)
    return reply(await (answer(call, view) if is_now(call, point) else query_as_of(call, point, view)))


@ROUTES.add("DELETE", "/v1/clusters/{cluster}/offenders/{node}", Offender)
async def _trust(call: Call) -> web.Response:
    """Clear the failures that count against a node."""
    cluster, node = call.request.match_info["cluster"], call.request.match_info["node"]
    await call.gateway.execute(Trust(call.actor, cluster, node))
    return reply(offender(call.gateway.state, cluster, node, call.reader))


@ROUTES.add("POST", "/v1/faults", Accepted, status=HTTPStatus.ACCEPTED, body=Fault)
async def _inject(call: Call) -> web.Response:
    """Inject a fault, or shrink a link."""
    # The edge injects it, so that it takes the path of a real one.
    fault = await call.body(Fault)
    cluster = _cluster_of(call.gateway.state, fault)
    return _accepted(cluster, await ask_monitor(call.gateway.log, cluster, call.actor, inject=fault))


@ROUTES.add("POST", "/v1/repairs", Accepted, status=HTTPStatus.ACCEPTED, body=Target)
async def _repair(call: Call) -> web.Response:
    """Undo a fault, or declare a repair."""
    target = await call.body(Target)
    cluster = _cluster_of(call.gateway.state, target)
    return _accepted(cluster, await ask_monitor(call.gateway.log, cluster, call.actor, repair=target))


def _accepted(cluster: str, answer: MonitorReply) -> web.Response:
    if answer.error:
        raise RefusedError("not_found", answer.error)
    return reply(Accepted(cluster), HTTPStatus.ACCEPTED)


def _cluster_of(state: RegionState, target: Target) -> str:
    """Returns the cluster whose edge handles a fault or a repair."""
    members = state.config.clusters
    for name in (target.cluster, *(target.spine or ())):
        if name is not None and name not in members:
            raise RefusedError("not_found", describe_unknown("cluster", name, members))
    if target.spine:
        return min(target.spine)  # one end is enough, since the lower report counts
    searched = [cluster for cluster in state.clusters.values() if cluster.name in members]
    searched = [cluster for cluster in searched if target.cluster in (None, cluster.name)]
    owners = [cluster.name for cluster in searched if target.node in cluster.nodes]
    if not owners:
        nodes = (node for cluster in searched for node in cluster.nodes)
        raise RefusedError("not_found", describe_unknown("node", target.node or "", nodes))
    if len(owners) > 1:
        raise RefusedError(
            "conflict", f"node {target.node} is in {join_words(owners, 'and')}; name its cluster"
        )
    return owners[0]
