"""Counts the work of a round or a query, so that a caller with an event loop can move a long one off it.

The count changes no result. With no limit set, as in the simulator, nothing is counted.
"""

from collections.abc import Callable
from contextvars import ContextVar
from math import inf

# A step is about what one victim or one quick search costs, some 25 µs.
MAX_INLINE_STEPS = 512
GPUS_PER_STEP = 16


class TooLong(BaseException):
    """Abandons the work. Like a cancellation, it passes the handlers that would fail a job for it."""


def abandon() -> None:
    raise TooLong


class Limit:
    """Calls `on_passed` once, if the work in its `with` block takes more than MAX_INLINE_STEPS."""

    def __init__(self, on_passed: Callable[[], None] = abandon) -> None:
        self.on_passed = on_passed
        self.steps_left: float = MAX_INLINE_STEPS

    def __enter__(self) -> None:
        self._token = _limit.set(self)

    def __exit__(self, *_: object) -> None:
        _limit.reset(self._token)


_limit = ContextVar[Limit | None]("effort_limit", default=None)


def spend(steps: int) -> None:
    """Counts work that is about to be done. It may raise TooLong, so any change must be in a trial."""
    if limit := _limit.get():
        limit.steps_left -= steps
        if limit.steps_left < 0:
            limit.steps_left = inf
            limit.on_passed()
