"""Logs where the event loop is stuck. A stuck loop answers no probe, and cannot say why by itself."""

import asyncio
import logging
import sys
import threading
import traceback

_CHECK_EVERY_S = 1.0
# Counted, not timed, so that a pause of the whole process is one miss however long it lasts.
_MAX_MISSES = 10

_logger = logging.getLogger(__name__)


async def watch_event_loop() -> None:
    """Runs until cancelled."""
    stopped = threading.Event()
    arguments = (asyncio.get_running_loop(), threading.get_ident(), stopped)
    threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True).start()
    try:
        await asyncio.Event().wait()
    finally:
        stopped.set()


def _watch(loop: asyncio.AbstractEventLoop, thread: int, stopped: threading.Event) -> None:
    answered, misses = threading.Event(), 0
    answered.set()
    while not stopped.wait(_CHECK_EVERY_S):
        misses = 0 if answered.is_set() else misses + 1
        if not misses:
            answered.clear()
            loop.call_soon_threadsafe(answered.set)
        elif misses == _MAX_MISSES:
            stack = "".join(traceback.format_stack(sys._current_frames()[thread]))
            _logger.error(
                "the gateway has answered nothing for %g s. It is in:\n%s", misses * _CHECK_EVERY_S, stack
            )
