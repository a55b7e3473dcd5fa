"""What is ahead for a job: a stop that is coming for it or for its sake, and what would start it sooner."""

from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from itertools import islice

from msgspec.structs import replace

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide.booking import floor_claim
from spanloom_gateway.core.decide.drf import poorest_leaves
from spanloom_gateway.core.decide.scheduler.backfill import Backfill
from spanloom_gateway.core.decide.scheduler.nomination import dry_run, in_free_room
from spanloom_gateway.core.decide.scheduler.reservations import Reserver
from spanloom_gateway.core.decide.transaction import Nomination, Postponement, Transaction
from spanloom_gateway.core.placement.search import find_any_placement
from spanloom_gateway.core.queries.calendar import calendar_stop, own_entries
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import cannot_save, save_interval_s
from spanloom_schemas.log.reasons import Reason

_MAX_RIVALS = 4  # waiting jobs that are asked whom they would stop
_HORIZON_S = 7 * 86400  # a stop that is further off is no news

BEHIND_RESERVATION = Reason(
    "behind_reservation",
    "the free GPUs are kept for a job that is ahead of it, which would have to kill it; it would start "
    "now if it could save (`checkpoint_on_request` or `checkpoint_every_s`)",
)


def is_held_back(state: RegionState, job: Job) -> bool:
    """Whether a job that has room waits only because it cannot save, and would be in a holder's way."""
    if not (state.reservations.by_key and cannot_save(job)) or floor_claim(
        state, state.accounts[job.tenant], job
    ):
        return False
    with Transaction(state, state.now_s, find_any_placement) as tx:
        return Backfill(tx, Reserver(tx), job).place(partial(in_free_room, tx, claim=None)) is None


def outlook(state: RegionState, job: Job, now_s: float) -> tuple[list[str], float | None]:
    """Returns sentences about the job's prospects, which name no other job, and when it may be stopped."""
    if state.queue:  # the stops that are coming are looked for among all the gangs
        effort.spend(len(state.attempts))
    if job in state.queue.bucket_of:
        return [*_prospects(state, job, now_s), *own_entries(state, job)], None
    stops = sorted(filter(None, (_stop_for_rival(state, job, now_s), calendar_stop(state, job, now_s))))
    return [sentence for sentence, _ in stops], min((at_s for _, at_s in stops), default=None)


def _stop_for_rival(state: RegionState, job: Job, now_s: float) -> tuple[str, float] | None:
    if not (job.attempt and job.attempt.run and job.attempt.is_active and job.spec.preemptible):
        return None
    found = (dry_run(state, rival, now_s) for rival in islice(_rivals(state, job), _MAX_RIVALS))
    stops = [stop for stop in found if isinstance(stop, Postponement) and job.attempt in stop.victims]
    if not stops or (at_s := min(stop.pays_at_s for stop in stops)) > now_s + _HORIZON_S:
        return None
    when = "just after its next checkpoint, in" if save_interval_s(job) else "in"
    return (
        "A waiting job is due its GPUs. Unless other room comes free, "
        f"it is stopped {when} about {_wait(at_s, now_s)}."
    ), at_s


def _rivals(state: RegionState, job: Job) -> Iterator[Job]:
    """Yields the waiting jobs likeliest to stop others: holders, then each needy tenant's first."""
    waiting = sum(leaf.leaves for leaf in state.queue.by_leaf)
    leaves = islice(poorest_leaves(state.tenancy, state.tenancy.root, waiting), _MAX_RIVALS)
    firsts = (
        min((bucket.jobs[0] for bucket in state.queue.front(leaf)), key=lambda first: first.queue_key)
        for leaf in leaves
    )
    yield from dict.fromkeys((*(held.job for held in state.reservations.by_key.values()), *firsts))


def _prospects(state: RegionState, job: Job, now_s: float) -> Iterator[str]:
    found = dry_run(state, job, now_s)
    if isinstance(found, Postponement):
        yield "Stopping others for it now would waste more GPU time than it has lost by waiting. That is " + (
            f"expected to change in about {_wait(found.pays_at_s, now_s)}."
            if found.pays_at_s <= now_s + _HORIZON_S
            else "not expected to change within a week."
        )
    if job.spec.within is None and len(job.demand.clusters) > 1 and not isinstance(found, Nomination):
        spanning = replace(job, demand=replace(job.demand, within="region"))
        with Transaction(state, now_s, find_any_placement) as tx, tx.minding_calendar(job):
            fits = isinstance(in_free_room(tx, spanning, None), Nomination)
        if fits and not is_held_back(state, spanning):
            yield "It would start now with `within: region`, across clusters."


def _wait(at_s: float, now_s: float) -> timedelta:
    return timedelta(seconds=round(max(at_s - now_s, 0)))
