"""Lets the code that shows or assigns many jobs go on when it raises for one.

That code gives the job a degraded answer, and reports the error here. What becomes of the report is up to the
caller. With no handler, as in the simulator, the error is raised again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from spanloom_schemas.log.reasons import INTERNAL_ERROR, Reason

Handler = Callable[[str, Exception], None]  # takes a job's id, and its error

DEGRADED = Reason(
    INTERNAL_ERROR.code, "a fault in Spanloom hides some of this job; the gateway's log has the details"
)

_handler = ContextVar[Handler | None]("fault_handler", default=None)


@contextmanager
def reported_to(handler: Handler) -> Iterator[None]:
    """Handles the faults in this block, and in the tasks that it starts."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def report(job_id: str, error: Exception) -> None:
    if (handler := _handler.get()) is None:
        raise error
    handler(job_id, error)
