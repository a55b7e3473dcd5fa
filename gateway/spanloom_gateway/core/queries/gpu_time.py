"""Where GPU time went, for a job, a tenant or the region, and what stopping a gang would cost."""

from collections.abc import Iterable, Mapping
from copy import copy

from spanloom_gateway.core.decide.preemption.price import waste
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader
from spanloom_gateway.core.state.gpu_time import Ledger, accrue
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import reports_nothing, unsaved_s
from spanloom_schemas.api.gpu_time import GpuTime, GpuTimeReport, StopCost
from spanloom_schemas.log.gpu_time import Cause, TimeAccount


def gpu_time_report(state: RegionState, now_s: float = 0, reader: Reader = AUDITOR) -> GpuTimeReport:
    """Returns the accounts of the reader's tenants. `now_s` matters only if it is past the log's time."""
    by_path = accounts_by_tenant(state)
    own = (account for (path, _), account in state.ledger.tenants.items() if reader.sees(path))
    return GpuTimeReport(
        state.ledger.since_s,
        gpu_time(state.ledger, own, now_s),
        {path: gpu_time(state.ledger, by_path[path], now_s) for path in by_path if reader.sees(path)},
    )


def accounts_by_tenant(state: RegionState) -> dict[str, list[TimeAccount]]:
    """Returns the accounts at or under each tenant, in the tree's order. Removed tenants come last."""
    by_path: dict[str, list[TimeAccount]] = {path: [] for path in state.accounts if path}
    for (leaf, _), account in state.ledger.tenants.items():
        path = leaf
        while path:
            by_path.setdefault(path, []).append(account)
            path = path.rpartition("/")[0]
    return by_path


def summed(ledger: Ledger, accounts: Iterable[TimeAccount], now_s: float = 0) -> TimeAccount:
    """Returns the sum of these accounts as of a time, and leaves them as they are."""
    total, reading = TimeAccount(), ledger.reading_at(now_s)
    for account in map(copy, accounts):
        accrue(account, *reading)
        total.worked += account.worked
        total.served += account.served
        total.unused += account.unused
        total.idle += account.idle
        total.saved += account.saved
        total.unreported += account.unreported
        for losses, more in ((total.redone, account.redone), (total.overhead, account.overhead)):
            for cause, amount in more.items():
                losses[cause] = losses.get(cause, 0) + amount
    return total


def gpu_time(ledger: Ledger, accounts: Iterable[TimeAccount], now_s: float = 0) -> GpuTime:
    total = summed(ledger, accounts, now_s)
    redone, overhead = sum(total.redone.values()), sum(total.overhead.values())
    kept, whole = total.worked + total.served - redone - overhead, total.worked + total.served + total.idle
    return GpuTime(
        kept=hours(kept),
        redone=hours(redone),
        overhead=hours(overhead),
        idle_while_jobs_wait=hours(total.idle),
        goodput=round(max(kept, 0) / whole, 4) if whole else None,
        unsaved=hours(kept - total.served - total.saved),
        unreported=hours(total.unreported),
        unused_in_slices=hours(total.unused),
        redone_by=largest_first(total.redone),
        overhead_by=largest_first(total.overhead),
    )


def stop_cost(state: RegionState, gang: Attempt, now_s: float) -> StopCost:
    """Returns the price that the scheduler puts on stopping the gang now."""
    unsaved, overhead = waste(state, gang, now_s) if gang.gpus else (0, 0)
    runs = gang.job.kind.hosted_by(gang) or (gang,)
    is_upper_bound = any(unsaved_s(run, now_s) and reports_nothing(run) for run in runs)
    return StopCost(hours(unsaved), hours(overhead), is_upper_bound and unsaved > 0)


def kill_cost(state: RegionState, gang: Attempt, now_s: float) -> StopCost:
    """Returns what the gang would lose if it were stopped with no time to save."""
    unsaved = gpu_time(state.ledger, [gang.job.gpu_time], now_s).unsaved
    return StopCost(unsaved, 0, unsaved > 0 and reports_nothing(gang))


def largest_first(losses: Mapping[Cause, float]) -> dict[Cause, float]:
    return {cause: hours(losses[cause]) for cause in sorted(losses, key=lambda each: (-losses[each], each))}


def hours(gpu_s: float) -> float:
    return round(max(0.0, gpu_s) / 3600, 6)
