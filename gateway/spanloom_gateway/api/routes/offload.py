"""Answers plans and explanations. One that proves long starts again in a fork, one at a time."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar, cast

from aiohttp import web

from spanloom_gateway.api.auth.limits import Service
from spanloom_gateway.api.http.routing import Call
from spanloom_gateway.core import effort, faults
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.explain import plan
from spanloom_gateway.core.queries.jobs import encoded_workers_of
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.job_faults import with_faults
from spanloom_gateway.runtime.process.forks import run_in_fork
from spanloom_schemas.api.jobs import Plan
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobSpec

T = TypeVar("T")

FORK_LOCK = web.AppKey("fork_lock", asyncio.Lock)
_FORK = Service("fork", places=1)


async def explain_job(call: Call, explain: Callable[[RegionState, str, Reader, float], T]) -> T:
    """Returns an explanation of the job in the request's path."""
    return await answer(call, lambda state: explain(state, call.job_id, call.reader, time.time()))


async def plan_job(call: Call, spec: JobSpec) -> Plan:
    return await answer(call, lambda state: plan(state, spec, time.time(), call.reader, encoded_workers_of))


async def answer(call: Call, query: Callable[[RegionState], T]) -> T:
    with contextlib.suppress(effort.TooLong), effort.Limit():
        return query(call.gateway.state)
    return await answer_in_fork(call, query)


async def answer_in_fork(call: Call, query: Callable[[RegionState], T]) -> T:
    async with _turn_to_fork(call):
        result, found = await run_in_fork(partial(with_faults, _or_refusal, query, call.gateway.state))
    for job_id, error in found.items():
        faults.report(job_id, error)
    if isinstance(result, Reason):  # the state may have changed while it waited for its turn
        raise RefusedError(result.code, result.message)
    return cast(T, result)


def _or_refusal(query: Callable[[RegionState], T], state: RegionState) -> T | Reason:
    try:
        return query(state)
    except RefusedError as error:
        return error.reason


@contextlib.asynccontextmanager
async def _turn_to_fork(call: Call) -> AsyncIterator[None]:
    async with call.meter.queued_for(_FORK):
        await call.meter.pace()  # before the lock, which other tenants wait for
        async with call.request.app[FORK_LOCK]:
            yield
