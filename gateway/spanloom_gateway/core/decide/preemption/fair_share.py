"""Preemption for fair share: which tenants are richer than the preemptor's, and stay so.

Outside its floor, a job evicts peers at most once until a job arrives, ends or is changed, or the
configuration or the hardware changes. It takes over its victim's standing, and is backfill only if that was.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice

from spanloom_gateway.core.decide.drf import richest_leaves
from spanloom_gateway.core.decide.preemption.preemptor import Preemptor
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.floors import is_within_floor
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.tenancy import Tenancy

_RICHEST_LEAVES = 8  # that fair share may take from, and one more for each GPU wanted


def richer_leaves(state: RegionState, preemptor: Preemptor, now_s: float) -> Iterator[Account]:
    """Yields the tenants from which the preemptor may take peers, which are gangs of its own class."""
    tenancy, job, models = state.tenancy, preemptor.job, preemptor.job.demand.models
    # Floors, classes and priorities evict only downwards. Between peers, this limit is what ends evictions.
    if preemptor.fits_floor or job.id in state.jobs.preempted_peers:
        return
    leaves = (
        leaf
        for leaf in _leaves_of_richer_branches(tenancy, preemptor)
        if models is None
        or any(f"gpus/{model}" in leaf.active for model in models)
        or preemptor.account.has_ceiling
    )
    for leaf in islice(leaves, _RICHEST_LEAVES + preemptor.charge.get("gpus", 0) // 1000):
        has_peer = any(is_peer_past_min_run(state, gang, job, now_s) for gang in leaf.gangs)
        if has_peer and stays_richer(tenancy, preemptor, leaf):
            yield leaf


def _leaves_of_richer_branches(tenancy: Tenancy, preemptor: Preemptor) -> Iterator[Account]:
    """Yields distant branches' leaves before those of near relatives, and the richest first."""
    for ours in reversed(preemptor.account.lineage):
        if ours.parent is None or len(ours.parent.children) == 1:
            continue
        after = tenancy.share_with(ours, preemptor.charge, preemptor.charge)
        for other in reversed(tenancy.children_by_share(ours.parent)):
            if tenancy.share(other) <= after:
                break
            if other is not ours and not is_within_floor(other, preemptor.charge):
                yield from richest_leaves(tenancy, other)


def is_peer_past_min_run(state: RegionState, gang: Attempt, job: Job, now_s: float) -> bool:
    # A claim that follows its job's own gang is as old as that gang's run.
    run = gang.job.runs[-1] if gang is gang.job.successor else gang.run
    if gang.job.class_rank != job.class_rank or run is None:
        return False
    return gang.job.kind.started_s(run) + state.config.policy.min_run_s <= now_s


def next_min_run_end_s(state: RegionState, now_s: float) -> float | None:
    """Returns when a gang will next have run long enough to be evicted for fair share."""
    min_run_s, starts_s = state.config.policy.min_run_s, state.attempts.recent_starts_s
    at = bisect_right(starts_s, now_s, key=lambda start_s: start_s + min_run_s)
    return starts_s[at] + min_run_s if at < len(starts_s) else None


def stays_richer(tenancy: Tenancy, preemptor: Preemptor, victim: Account) -> bool:
    """Whether the victim's branch has more weighted share than the preemptor's would have with the job."""
    ours, theirs = preemptor.account.competing_branches(victim)
    charge = preemptor.charge
    is_richer = tenancy.share_with(ours, charge, charge) < tenancy.share_with(theirs, {}, charge)
    return is_richer and not is_within_floor(theirs, charge)


def could_evict_back(tenancy: Tenancy, preemptor: Preemptor, victim: Account, lost: Amounts) -> bool:
    """Whether fair share would let the victim evict the preemptor in turn. Ask with all victims removed."""
    ours, theirs = preemptor.account.competing_branches(victim)
    return tenancy.share_with(theirs, lost, lost) < tenancy.share_with(ours, preemptor.charge, lost)
