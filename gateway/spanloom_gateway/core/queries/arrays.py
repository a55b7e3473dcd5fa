"""What an array shows. It never runs itself, so its state and its reason come from its copies."""

from collections.abc import Callable

from spanloom_gateway.core.state.arrays import Array
from spanloom_gateway.core.state.job import Job
from spanloom_schemas.api.jobs import JobState
from spanloom_schemas.log.reasons import Reason


def array_state(array: Array) -> JobState | None:
    """Returns `running` while any copy holds GPUs, and else None: it then reads as a plain job."""
    return "running" if array.has_started else None


def array_reason(array: Array, reason_of: Callable[[Job], Reason | None]) -> Reason | None:
    """Returns why the first unfinished copy waits, unless another has started."""
    return None if array.has_started else reason_of(next(iter(array.members)))
