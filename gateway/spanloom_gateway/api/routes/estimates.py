"""Adds estimated starts to answers. All callers share one forecast, which is made only when one asks."""

import contextlib
import logging
import time
from math import inf

from aiohttp import web
from msgspec.structs import replace

from spanloom_gateway.api.auth.limits import RateLimitedError
from spanloom_gateway.api.http.routing import Call
from spanloom_gateway.api.routes.offload import answer_in_fork
from spanloom_gateway.core import effort
from spanloom_gateway.core.queries.forecast.starts import estimate_starts
from spanloom_schemas.api.console import JobSummary
from spanloom_schemas.api.jobs import Why

_FRESH_S = 10

_logger = logging.getLogger(__name__)


class Forecaster:
    """Keeps a forecast until the state changes or, if it took a fork, for a few seconds regardless."""

    def __init__(self) -> None:
        self._starts_s: dict[str, float] = {}
        self._made_s = -inf
        self._sequence: int | None = None  # None: it took a fork
        self._is_busy = False

    async def starts_s(self, call: Call) -> dict[str, float]:
        """Returns estimates by job id. No caller waits for a forecast that another has asked for."""
        age_s, sequence = time.monotonic() - self._made_s, call.gateway.log.fold.sequence
        if self._is_busy or (age_s < _FRESH_S and self._sequence in (None, sequence)):
            return self._starts_s if age_s < 3 * _FRESH_S else {}
        self._is_busy = True
        try:
            self._starts_s, self._sequence = await _forecast(call)
        except RateLimitedError:
            raise
        except Exception:  # the answer is still of use without estimates
            _logger.exception("estimating starts hit a fault")
            self._starts_s, self._sequence = {}, None
        finally:
            self._is_busy = False
        self._made_s = time.monotonic()
        return self._starts_s


async def _forecast(call: Call) -> tuple[dict[str, float], int | None]:
    with contextlib.suppress(effort.TooLong), effort.Limit():
        return estimate_starts(call.gateway.state, time.time()), call.gateway.log.fold.sequence
    return await answer_in_fork(call, lambda state: estimate_starts(state, time.time())), None


FORECASTER = web.AppKey("forecaster", Forecaster)


async def with_estimates(call: Call, jobs: list[JobSummary]) -> list[JobSummary]:
    if not any(job.state == "queued" for job in jobs):
        return jobs
    starts_s = await call.request.app[FORECASTER].starts_s(call)
    return [
        replace(job, estimated_start_s=starts_s.get(job.id)) if job.state == "queued" else job for job in jobs
    ]


async def why_with_estimate(call: Call, why: Why) -> Why:
    if why.job.state != "queued":
        return why
    start_s = (await call.request.app[FORECASTER].starts_s(call)).get(why.job.id)
    return replace(why, estimated_start_s=start_s)
