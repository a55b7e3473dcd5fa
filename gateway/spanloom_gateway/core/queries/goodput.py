"""GPU time over the last hour, day or month: step by step, by tenant, and the jobs that lost the most."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import copy
from itertools import pairwise

from msgspec import Struct, field

from spanloom_gateway.core import effort
from spanloom_gateway.core.queries.gpu_time import hours, largest_first
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader, is_within
from spanloom_gateway.core.state.gpu_time import PERIODS, Ledger, Reading, accrue, cause_of
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.gpu_time import GoodputHistory, GoodputStep, JobLoss, PeriodTime
from spanloom_schemas.log.gpu_time import Cause, Period

_MAX_LOSSES = 10
_JOBS_PER_STEP = 256
_ACCOUNTS_PER_STEP = 32
_TOTALS_PER_STEP = 3


class Totals(Struct, frozen=True, gc=False):
    """The sums of a tenant's accounts."""

    used: float = 0  # by runs, including what was then lost
    idle: float = 0
    unreported: float = 0
    redone: dict[Cause, float] = field(default_factory=dict)
    overhead: dict[Cause, float] = field(default_factory=dict)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            self.used + other.used,
            self.idle + other.idle,
            self.unreported + other.unreported,
            _added(self.redone, other.redone),
            _added(self.overhead, other.overhead),
        )


def _added(losses: dict[Cause, float], more: dict[Cause, float]) -> dict[Cause, float]:
    if not (losses and more):
        return losses or more
    return losses | {cause: losses.get(cause, 0) + amount for cause, amount in more.items()}


_NOTHING = Totals()


def goodput_history(
    state: RegionState,
    period: Period | None = None,
    tenant: str | None = None,
    reader: Reader = AUDITOR,
    now_s: float = 0,
) -> GoodputHistory:
    """Returns the history of the reader's tenants at or under `tenant`. `now_s` matters if past the log's."""
    ledger = state.ledger
    now_s = max(now_s, ledger.now_s)
    fitting = (name for name, (step_s, steps) in PERIODS.items() if now_s - ledger.since_s <= step_s * steps)
    period = period or next(fitting, "month")
    effort.spend(len(ledger.tenants) // _ACCOUNTS_PER_STEP)
    effort.spend(len(state.jobs) // _JOBS_PER_STEP)

    def is_shown(path: str) -> bool:
        return reader.sees(path) and (tenant is None or is_within(path, tenant))

    readings = _readings(ledger, period, now_s)
    models: dict[str, list[str]] = defaultdict(list)
    for leaf, model in ledger.tenants:
        if is_shown(leaf):
            models[leaf].append(model)
    effort.spend(sum(map(len, models.values())) * len(readings) // _TOTALS_PER_STEP)
    by_leaf = {leaf: _steps_of([_totals(each, leaf, models[leaf]) for each in readings]) for leaf in models}
    by_path: dict[str, list[Totals]] = {path: [] for path in state.accounts}
    for leaf, steps in by_leaf.items():
        path, whole = leaf, _sum(steps)
        while path and is_shown(path):
            by_path.setdefault(path, []).append(whole)
            path = path.rpartition("/")[0]
    columns = [_sum([steps[at] for steps in by_leaf.values()]) for at in range(len(readings) - 1)]
    return GoodputHistory(
        period=period,
        step_s=PERIODS[period][0],
        steps=[
            GoodputStep(before.at_s, after.at_s, _in_hours(column))
            for (before, after), column in zip(pairwise(readings), columns, strict=True)
        ],
        total=_in_hours(_sum(columns)),
        tenants={path: _in_hours(_sum(parts)) for path, parts in by_path.items() if parts},
        losses=heapq.nlargest(
            _MAX_LOSSES,
            _losses(state, is_shown, readings[0].at_s),
            key=lambda loss: loss.redone + loss.overhead,
        ),
    )


def _readings(ledger: Ledger, period: Period, now_s: float) -> list[Reading]:
    """Returns the readings at the ends of the period's steps. The last step is still going on."""
    accounts = ledger.copy_accounts()
    readings = ledger.readings_until(period, now_s, accounts)
    found = [each for each in readings if ledger.since_s < each.at_s < now_s]
    step_s, steps = PERIODS[period]
    if not found or (len(found) < steps and found[0].at_s - step_s <= ledger.since_s):
        found.insert(0, Reading(ledger.since_s, 0, {}))
    return [*found, Reading(*ledger.reading_at(now_s), accounts)]


def _totals(reading: Reading, leaf: str, models: list[str]) -> Totals:
    parts = []
    for model in models:
        if account := reading.accounts.get((leaf, model)):
            accrue(then := copy(account), reading.at_s, reading.idle_per_gpu_s)
            used = then.worked + then.served
            parts.append(Totals(used, then.idle, then.unreported, then.redone, then.overhead))
    return _sum(parts)


def _steps_of(totals: list[Totals]) -> list[Totals]:
    """Returns what each step added to a tenant's totals.

    Work is only known to be lost when its run ends. What is lost in a step beyond the time used in it was
    done earlier, so it moves back to the steps before, and any that is older than the period is left out.
    """
    steps, moved = [], _NOTHING
    for after, before in pairwise(reversed(totals)):
        step = _sum([after, _scaled(before, -1), moved])
        lost = sum(step.redone.values()) + sum(step.overhead.values())
        share = min(max(step.used, 0) / lost, 1) if lost > 0 else 1
        losses = Totals(0, 0, step.unreported, step.redone, step.overhead)
        moved = _scaled(losses, 1 - share)
        steps.append(_sum([step, _scaled(moved, -1)]) if share < 1 else step)
    return steps[::-1]


def _scaled(totals: Totals, factor: float) -> Totals:
    redone, overhead = (
        {cause: amount * factor for cause, amount in losses.items()}
        for losses in (totals.redone, totals.overhead)
    )
    return Totals(totals.used * factor, totals.idle * factor, totals.unreported * factor, redone, overhead)


def _sum(parts: list[Totals]) -> Totals:
    return sum(parts, _NOTHING)


def _in_hours(totals: Totals) -> PeriodTime:
    redone, overhead = sum(totals.redone.values()), sum(totals.overhead.values())
    kept, whole = max(totals.used - redone - overhead, 0), totals.used + totals.idle
    return PeriodTime(
        kept=hours(kept),
        redone=hours(redone),
        overhead=hours(overhead),
        idle_while_jobs_wait=hours(totals.idle),
        goodput=round(kept / whole, 4) if hours(whole) else None,
        unreported=hours(totals.unreported),
        redone_by=_causes(totals.redone),
        overhead_by=_causes(totals.overhead),
    )


def _causes(losses: dict[Cause, float]) -> dict[Cause, float]:
    return {cause: amount for cause, amount in largest_first(losses).items() if amount}


def _losses(state: RegionState, is_shown: Callable[[str], bool], from_s: float) -> Iterator[JobLoss]:
    """Yields what each job lost to each cause, in the runs that have ended since then."""
    for job in state.jobs.by_age:
        if (job.gpu_time.redone or job.gpu_time.overhead) and is_shown(job.tenant):
            effort.spend(1 + len(job.runs) // 8)
            yield from _losses_of(job, from_s)


def _losses_of(job: Job, from_s: float) -> Iterator[JobLoss]:
    lost: dict[Cause, list[tuple[float, float, bool]]] = defaultdict(list)
    cause: Cause | None = None
    for run in job.runs:
        # A run that finishes, or is cancelled, loses only its restart, which the stop before it caused.
        is_last = run.ended_by == "finished" or (job.outcome == "cancelled" and run is job.runs[-1])
        cause = cause if is_last else cause_of(run)
        if cause and run.end_s is not None and run.end_s > from_s and (run.redone_s or run.overhead_s):
            gpus = run.placement.gpus
            lost[cause].append((gpus * (run.redone_s or 0), gpus * run.overhead_s, run.is_unreported))
    for cause, runs in lost.items():
        redone, overhead, unreported = zip(*runs, strict=True)
        yield JobLoss(
            job.id,
            job.spec.name,
            job.tenant,
            cause,
            hours(sum(redone)),
            hours(sum(overhead)),
            any(unreported),
        )
