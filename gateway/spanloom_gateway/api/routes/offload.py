"""Explains and plans jobs without holding up the gateway."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiohttp import web

from spanloom_gateway.api.calls import Call
from spanloom_gateway.core.decide.admission import resolve
from spanloom_gateway.core.placement.search import has_room
from spanloom_gateway.core.queries.explain import plan
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.process.forks import run_in_fork
from spanloom_schemas.api.jobs import Plan
from spanloom_schemas.spec.job import JobSpec

T = TypeVar("T")

FORKING = web.AppKey("forking", asyncio.Lock)

MAX_INLINE_GPUS = 8192  # on the event loop
_MAX_RACKS_SEARCHED_HERE = 500


async def explained(call: Call, job_id: str, explain: Callable[[RegionState, str], T]) -> T:
    """A slow explanation is worked out in a copy of the process, one at a time."""
    if _is_slow(call.gateway.state, call.gateway.state.job(job_id)):
        async with call.request.app[FORKING]:
            call.gateway.state.job(job_id)  # if it was forgotten meanwhile, the refusal must come from here
            return await run_in_fork(partial(explain, call.gateway.state, job_id))
    return explain(call.gateway.state, job_id)


async def planned(call: Call, spec: JobSpec) -> Plan:
    """Likewise for a dry run."""
    state = call.gateway.state
    if spec.gpus > MAX_INLINE_GPUS or (
        _has_many_racks(state) and not has_room(state.federation, resolve(state, spec).demand)
    ):
        async with call.request.app[FORKING]:
            resolve(call.gateway.state, spec)  # a refusal must come from here
            return await run_in_fork(partial(plan, call.gateway.state, spec, time.time()))
    return plan(state, spec, time.time())


def _is_slow(state: RegionState, job: Job) -> bool:
    """A placed job's groups are measured rank by rank. A waiting one is searched for in many shapes."""
    return job.spec.gpus > MAX_INLINE_GPUS or (job.is_waiting and _has_many_racks(state))


def _has_many_racks(state: RegionState) -> bool:
    return sum(len(cluster.leaves) for cluster in state.clusters.values()) > _MAX_RACKS_SEARCHED_HERE
