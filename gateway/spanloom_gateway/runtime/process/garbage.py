"""Keeps the garbage collector's pauses short, however much the gateway holds.

A full collection visits every job and node, though nearly all that die are freed by reference counting.
So whatever survives one collection is left out of the later ones.
"""

import asyncio
import gc
import logging
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_gateway.runtime.process.forks import run_in_fork
from spanloom_gateway.runtime.process.tasks import run_until_first_done

_MAX_YOUNG = 20_000  # objects, which take a few milliseconds to visit
_LOOK_EVERY_S = 600
_MAX_DEAD_SHARE = 0.2

_logger = logging.getLogger(__name__)


async def with_short_gc_pauses(service: Coroutine[Any, Any, None]) -> None:
    """For a service that has its process to itself."""
    with short_gc_pauses():
        await run_until_first_done(service, _collect_the_frozen())


@contextmanager
def short_gc_pauses() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(_MAX_YOUNG)
    gc.callbacks.append(_freeze_survivors)
    gc.freeze()
    try:
        yield
    finally:
        gc.callbacks.remove(_freeze_survivors)
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _freeze_survivors(phase: str, _: object) -> None:
    if phase == "stop":
        gc.freeze()


async def _collect_the_frozen() -> None:
    """Cycles that die frozen pile up slowly. A copy counts them, so the long pause comes only if it pays."""
    while True:
        await asyncio.sleep(_LOOK_EVERY_S)
        try:
            is_due = await run_in_fork(_collect_everything) > _MAX_DEAD_SHARE
        except GatewayError as error:
            _logger.warning("collecting all garbage, for it could not be counted: %s", error)
            is_due = True
        if is_due:
            _collect_everything()


def _collect_everything() -> float:
    """Gives the share of the objects that were dead."""
    gc.freeze()
    objects = gc.get_freeze_count()
    gc.unfreeze()
    return gc.collect() / objects
