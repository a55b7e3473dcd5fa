"""How long runs are expected to last, from their time limits and how much of those jobs have lately used."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate, islice
from math import inf

from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState

_RECENT_JOBS = 1000
_MIN_SAMPLES = 10


def limit_s(job: Job) -> float:
    """A replica that ends is replaced, so it holds its GPUs whatever its limit."""
    return inf if job.membership.replica else job.spec.time_limit_s or job.spec.lifetime_s or inf


class Lengths:
    """Each tenant is judged by its own jobs, so that none can skew what is expected of another's."""

    def __init__(self, state: RegionState) -> None:
        used: dict[str, list[float]] = defaultdict(list)
        for job in islice(reversed(state.jobs.finished), _RECENT_JOBS):
            run = job.runs[0] if len(job.runs) == 1 else None  # a later run has only the rest to do
            if run and run.end_s and job.spec.time_limit_s and run.ended_by in ("finished", "time_limit"):
                used[job.tenant].append(min((run.end_s - run.start_s) / job.spec.time_limit_s, 1))
        self._used = {tenant: sorted(parts) for tenant, parts in used.items() if len(parts) >= _MIN_SAMPLES}
        self._sums = {tenant: [0, *accumulate(parts)] for tenant, parts in self._used.items()}

    def expected_s(self, job: Job, so_far_s: float = 0) -> float:
        """Returns a run's whole length: the mean of those that used more of their limits than it has."""
        limit, parts = limit_s(job), self._used.get(job.tenant)
        if parts is None or limit != job.spec.time_limit_s:
            return limit
        first, sums = bisect_right(parts, so_far_s / limit), self._sums[job.tenant]
        return limit * (sums[-1] - sums[first]) / (len(parts) - first) if first < len(parts) else limit

    def end_s(self, gang: Attempt, now_s: float) -> float:
        job = gang.job
        if gang.is_leaving:
            return max(gang.deadline_s or now_s, now_s)
        run = job.runs[0] if job.spec.lifetime_s and job.runs else gang.run
        start_s = run.start_s if run else now_s
        return max(start_s + self.expected_s(job, now_s - start_s), now_s)
