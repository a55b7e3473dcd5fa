"""Runs slow explanations and plans in a forked copy of the gateway, one at a time, and quick ones inline."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

from aiohttp import web

from spanloom_gateway.api.auth.limits import Service
from spanloom_gateway.api.http.routing import Call
from spanloom_gateway.core import faults
from spanloom_gateway.core.decide.handlers.jobs import check_submission
from spanloom_gateway.core.placement.search import has_room
from spanloom_gateway.core.queries.explain import plan
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.job_faults import with_faults
from spanloom_gateway.runtime.process.forks import run_in_fork
from spanloom_schemas.api.jobs import Plan
from spanloom_schemas.spec.job import JobSpec

T = TypeVar("T")

FORK_LOCK = web.AppKey("fork_lock", asyncio.Lock)
_FORK = Service("fork", places=1)

MAX_INLINE_GPUS = 8192
_MAX_INLINE_RACKS = 500
_MAX_INLINE_GANGS = 500


async def explain_job(call: Call, explain: Callable[[RegionState, str, Reader, float], T]) -> T:
    """Returns an explanation of the job in the request's path."""
    if _is_slow(call.gateway.state, call.gateway.state.job(call.job_id)):
        async with _turn_to_fork(call):
            call.gateway.state.job(call.job_id)  # it may be forgotten by now, and a fork cannot refuse
            return await _in_fork(partial(explain, call.gateway.state, call.job_id, call.reader, time.time()))
    return explain(call.gateway.state, call.job_id, call.reader, time.time())


async def plan_job(call: Call, spec: JobSpec) -> Plan:
    state = call.gateway.state
    if spec.gpus > MAX_INLINE_GPUS or (
        _has_many_racks(state) and not has_room(state.federation, check_submission(state, spec)[0].demand)
    ):
        async with _turn_to_fork(call):
            check_submission(call.gateway.state, spec)  # a fork cannot refuse
            return await _in_fork(partial(plan, call.gateway.state, spec, time.time(), call.reader))
    return plan(state, spec, time.time(), call.reader)


@contextlib.asynccontextmanager
async def _turn_to_fork(call: Call) -> AsyncIterator[None]:
    async with call.meter.queued_for(_FORK):
        await call.meter.pace()  # before the lock, which other tenants wait for
        async with call.request.app[FORK_LOCK]:
            yield


async def _in_fork(work: Callable[[], T]) -> T:
    result, found = await run_in_fork(partial(with_faults, work))
    for job_id, error in found.items():
        faults.report(job_id, error)
    return result


def _is_slow(state: RegionState, job: Job) -> bool:
    # A placed job's groups are measured rank by rank, and a waiting job is searched for in many shapes.
    # While any job waits, the stops that are coming are looked for among all the gangs.
    has_many_victims = bool(state.queue) and len(state.attempts) > _MAX_INLINE_GANGS
    return job.spec.gpus > MAX_INLINE_GPUS or (job.is_waiting and _has_many_racks(state)) or has_many_victims


def _has_many_racks(state: RegionState) -> bool:
    return sum(len(cluster.leaves) for cluster in state.clusters.values()) > _MAX_INLINE_RACKS
