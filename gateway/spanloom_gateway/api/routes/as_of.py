"""Runs a query on the live state, or on a replay up to a sequence or a time."""

import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, TypeVar

from aiohttp import web
from msgspec import Meta

from spanloom_gateway.api.auth.limits import Service
from spanloom_gateway.api.http.routing import Call
from spanloom_gateway.api.routes.log import check_not_past_end
from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.history.replayer import Replayer
from spanloom_gateway.runtime.job_faults import with_faults
from spanloom_gateway.runtime.log.live import Log
from spanloom_schemas.errors import InputError
from spanloom_schemas.values import Count, Document

T = TypeVar("T")

_REPLAYER = web.AppKey("replayer", Replayer)
_REPLAY = Service("replay", places=1)

_logger = logging.getLogger(__name__)


class AsOf(Document, frozen=True, kw_only=True):
    at: Count | None = None  # a sequence
    at_s: Annotated[float, Meta(ge=0, le=10**12)] | None = None  # a Unix time


async def replayer_context(log: Log, app: web.Application) -> AsyncIterator[None]:
    """Keeps a replayer for the application's life, as one of its `cleanup_ctx`."""
    replayer = app[_REPLAYER] = Replayer(log)
    yield
    await replayer.close()


async def query_as_of(call: Call, point: AsOf, view: Callable[[RegionState], T]) -> T:
    """Returns the view of the state at that point. The view must pickle, to reach the replay process."""
    if is_now(call, point):
        return view(call.gateway.state)
    return await query_replay(call, point, partial(_of_state, view))


def is_now(call: Call, point: AsOf) -> bool:
    return point.at_s is None and point.at in (None, call.gateway.log.fold.sequence)


async def query_replay(call: Call, point: AsOf, question: Callable[[SeekableReplay], T]) -> T:
    """Has the replay process move to that point, and answer the question there."""
    end = call.gateway.log.fold.sequence
    if point.at is not None and point.at_s is not None:
        raise InputError("give `at` or `at_s`, not both", place="query")
    check_not_past_end(call.gateway.log, point.at or 0)
    async with call.meter.queued_for(_REPLAY):
        await call.meter.pace()
        answer, found = await call.request.app[_REPLAYER].ask(
            partial(with_faults, question), end if point.at is None else point.at, point.at_s
        )
    for job_id, error in found.items():  # the job may be sound by now, so it is not failed
        _logger.error("showing job %s as it was hit a fault", job_id, exc_info=error, extra={"job": job_id})
    return answer


def _of_state(view: Callable[[RegionState], T], replay: SeekableReplay) -> T:
    return view(replay.fold.state)
