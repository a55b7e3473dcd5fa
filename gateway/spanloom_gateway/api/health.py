"""The routes about health. A fault is injected at the edge, so that it takes the path of a real one."""

from http import HTTPStatus

from aiohttp import web

from spanloom_gateway.api.calls import Call, Route, reply
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.health import health_view
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.edges.monitors import ask_monitor, ask_monitors
from spanloom_schemas.api.health import Accepted, HealthView
from spanloom_schemas.errors import describe_unknown, join_words
from spanloom_schemas.wire.monitor import Fault, MonitorReply, Target


async def _health(call: Call) -> web.Response:
    replies = await ask_monitors(call.gateway.log)
    return reply(health_view(call.gateway.state, replies, call.caller.sees))


async def _inject(call: Call) -> web.Response:
    fault = await call.body(Fault)
    cluster = _cluster_of(call.gateway.state, fault)
    return _accepted(cluster, await ask_monitor(call.gateway.log, cluster, call.actor, inject=fault))


async def _repair(call: Call) -> web.Response:
    target = await call.body(Target)
    cluster = _cluster_of(call.gateway.state, target)
    return _accepted(cluster, await ask_monitor(call.gateway.log, cluster, call.actor, repair=target))


def _accepted(cluster: str, answer: MonitorReply) -> web.Response:
    if answer.error:
        raise RefusedError("not_found", answer.error)
    return reply(Accepted(cluster), HTTPStatus.ACCEPTED)


def _cluster_of(state: RegionState, target: Target) -> str:
    members = state.config.clusters
    for name in (target.cluster, *(target.spine or ())):
        if name is not None and name not in members:
            raise RefusedError("not_found", describe_unknown("cluster", name, members))
    if target.spine:
        return min(target.spine)  # one end is enough, since the lower holds
    searched = [each for each in state.clusters.values() if each.name in members]
    searched = [each for each in searched if target.cluster in (None, each.name)]
    owners = [each.name for each in searched if target.node in each.nodes]
    if not owners:
        nodes = (node for each in searched for node in each.nodes)
        raise RefusedError("not_found", describe_unknown("node", target.node or "", nodes))
    if len(owners) > 1:
        raise RefusedError(
            "conflict", f"node {target.node} is in {join_words(owners, 'and')}; name its cluster"
        )
    return owners[0]


_ACCEPTED = HTTPStatus.ACCEPTED
ROUTES = (
    Route("GET", "/v1/health", _health, "List what is unwell, and its jobs.", HealthView, needs="any"),
    Route("POST", "/v1/faults", _inject, "Inject a fault, or shrink a link.", Accepted, _ACCEPTED, Fault),
    Route("POST", "/v1/repairs", _repair, "Undo a fault, or declare a repair.", Accepted, _ACCEPTED, Target),
)
