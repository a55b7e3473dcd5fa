"""Logs, counts and fails each job that the gateway could not show or assign."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Callable
from typing import TypeVar

from spanloom_gateway.core import faults
from spanloom_gateway.core.commands import Fail, RefusedError
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_gateway.runtime.process.errors import UnavailableError

T = TypeVar("T")

_RETRY_AFTER_S = 1

_logger = logging.getLogger(__name__)


class JobFaults:
    """The handler for `core.faults`. It takes each job once, though every listing may report it again."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._known: set[str] = set()
        self._to_fail = asyncio.Queue[str]()

    def handle(self, job_id: str, error: Exception) -> None:
        if job_id in self._known:
            return
        jobs = self._gateway.state.jobs
        if len(self._known) > 2 * len(jobs):
            self._known = {job for job in self._known if job in jobs}
        self._known.add(job_id)
        self._gateway.metrics.job_faults.inc()
        _logger.error(
            "showing or assigning job %s hit a fault", job_id, exc_info=error, extra={"job": job_id}
        )
        self._to_fail.put_nowait(job_id)

    async def run(self) -> None:
        while True:
            job_id = await self._to_fail.get()
            try:
                with contextlib.suppress(RefusedError):  # it is forgotten already
                    await self._gateway.execute(Fail(job_id))
            except UnavailableError:
                self._to_fail.put_nowait(job_id)
                await asyncio.sleep(_RETRY_AFTER_S)
            except Exception:
                _logger.exception("job %s could not be failed", job_id)


def with_faults(work: Callable[..., T], *arguments: object) -> tuple[T, dict[str, Exception]]:
    """Returns the result and the faults, by job, in a form that can leave a fork or the replay process."""
    found: dict[str, Exception] = {}

    def note(job_id: str, error: Exception) -> None:
        found[job_id] = RuntimeError("".join(["in another process:\n", *traceback.format_exception(error)]))

    with faults.reported_to(note):
        return work(*arguments), found
