"""Reads the region as it is, or as it was at a sequence or a time."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, TypeVar

from aiohttp import web
from msgspec import Meta

from spanloom_gateway.api.calls import Call
from spanloom_gateway.api.history import check_known
from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.history.replayer import Replayer
from spanloom_gateway.runtime.log.live import Log
from spanloom_schemas.errors import InputError
from spanloom_schemas.values import Count, Document

T = TypeVar("T")

_REPLAYER = web.AppKey("replayer", Replayer)


class AsOf(Document, frozen=True, kw_only=True):
    at: Count | None = None  # a sequence
    at_s: Annotated[float, Meta(ge=0, le=10**12)] | None = None  # a Unix time


async def keep_replayer(log: Log, app: web.Application) -> AsyncIterator[None]:
    """For `cleanup_ctx`."""
    replayer = app[_REPLAYER] = Replayer(log)
    yield
    await replayer.close()


async def read(call: Call, point: AsOf, view: Callable[[RegionState], T]) -> T:
    """The view must pickle."""
    if is_now(call, point):
        return view(call.gateway.state)
    return await replay(call, point, partial(_of_state, view))


def is_now(call: Call, point: AsOf) -> bool:
    return point.at_s is None and point.at in (None, call.gateway.log.fold.sequence)


async def replay(call: Call, point: AsOf, question: Callable[[SeekableReplay], T]) -> T:
    end = call.gateway.log.fold.sequence
    if point.at is not None and point.at_s is not None:
        raise InputError("give `at` or `at_s`, not both", place="query")
    check_known(call.gateway.log, point.at or 0)
    return await call.request.app[_REPLAYER].ask(question, end if point.at is None else point.at, point.at_s)


def _of_state(view: Callable[[RegionState], T], chronicle: SeekableReplay) -> T:
    return view(chronicle.fold.state)
