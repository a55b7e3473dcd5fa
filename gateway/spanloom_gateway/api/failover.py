"""The routes about the region's gateways, their upgrades, and lost clusters."""

import time

from aiohttp import web

from spanloom_gateway.api.calls import Call, Route, reply
from spanloom_gateway.core.commands import DeclareLost
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_schemas.api.failover import Finalised, Loss, LostJob, Processes
from spanloom_schemas.values import Document


class LostQuery(Document, frozen=True):
    dry_run: bool = False


async def _processes(call: Call) -> web.Response:
    return reply(call.gateway.processes())


async def _finalise(call: Call) -> web.Response:
    return reply(await call.gateway.finalise(call.actor))


async def _lose(call: Call) -> web.Response:
    query, state, cluster = call.query(LostQuery), call.gateway.state, call.request.match_info["cluster"]
    jobs = [
        LostJob(attempt.job.id, attempt.job.spec.name, attempt.job.tenant)
        for attempt in state.attempts.values()
        if cluster in attempt.clusters and cluster not in attempt.gone
    ]
    command = DeclareLost(call.actor, cluster)
    if query.dry_run:
        decide(state, command, time.time())  # for its refusals
    else:
        await call.gateway.execute(command)
    return reply(Loss(cluster, list(dict.fromkeys(jobs))))


ROUTES = (
    Route("GET", "/v1/gateways", _processes, "List the live gateways, and each one's format.", Processes),
    Route(
        "POST",
        "/v1/upgrade/finalise",
        _finalise,
        "Let the gateways write the newest format. After this, they cannot be rolled back.",
        Finalised,
    ),
    Route(
        "POST",
        "/v1/clusters/{cluster}/lost",
        _lose,
        "Declare that nothing runs in a silent cluster. If something does, a job may run twice.",
        Loss,
        query=LostQuery,
    ),
)
