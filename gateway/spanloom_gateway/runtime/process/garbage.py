"""Keeps the garbage collector's pauses short, however much state the gateway holds.

A full collection visits every job and node, though reference counting frees nearly all that die. So only
the young generations are collected automatically, and the oldest only when much of it is garbage.
"""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_gateway.runtime.process.forks import run_in_fork, yield_the_cores
from spanloom_gateway.runtime.process.tasks import run_until_first_done

# Every second collection takes both young generations: 20,000 objects, which is a few milliseconds.
_THRESHOLDS = (10_000, 0, 2**31 - 1)
_CHECK_EVERY_S = 600
_CHECK_GROWTH_EVERY_S = 10
_CHECK_AT_GROWTH = 1.3  # a flood of connections leaves garbage far faster than usual
_MAX_GARBAGE_SHARE = 0.2

_logger = logging.getLogger(__name__)


async def with_short_gc_pauses(service: Coroutine[Any, Any, None]) -> None:
    """Runs a service that has its process to itself, with full collections only when they are needed."""
    with short_gc_pauses():
        await run_until_first_done(service, _collect_when_needed())


@contextmanager
def short_gc_pauses() -> Iterator[None]:
    """Turns off automatic full collections."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


async def _collect_when_needed() -> None:
    """Measures the garbage in a fork now and then, and runs a full collection here if there is much."""
    while True:
        await _wait_for_time_or_growth()
        try:
            is_due = await run_in_fork(_garbage_share) > _MAX_GARBAGE_SHARE
        except GatewayError as error:
            _logger.warning("collecting all garbage, for it could not be counted: %s", error)
            is_due = True
        if is_due:
            gc.collect()


async def _wait_for_time_or_growth() -> None:
    until_s, most_blocks = time.monotonic() + _CHECK_EVERY_S, sys.getallocatedblocks() * _CHECK_AT_GROWTH
    while (left_s := until_s - time.monotonic()) > 0 and sys.getallocatedblocks() <= most_blocks:  # noqa: ASYNC110
        await asyncio.sleep(min(left_s, _CHECK_GROWTH_EVERY_S))


def _garbage_share() -> float:
    yield_the_cores()
    objects = len(gc.get_objects())
    return gc.collect() / objects
