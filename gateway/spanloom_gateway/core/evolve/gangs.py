"""Events about one attempt, from its placement until all that it held is free."""

from bisect import bisect_left, insort
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.evolve.holdings import check_hardware, settle
from spanloom_gateway.core.evolve.slices import mark_displaced
from spanloom_gateway.core.fairness.resources import charge_of
from spanloom_gateway.core.job import Attempt, Job, Phase, Run
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.footprint import Footprint, footprint_of
from spanloom_schemas.log.decisions import (
    ClaimCleared,
    GangAborted,
    GangCommitted,
    GangPlaced,
    GangReleased,
    GangStopped,
    GraceExpired,
    ReportsDated,
)
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.log.observations import (
    AddressesFound,
    CheckpointPolled,
    CheckpointSaved,
    PartEnded,
    PartHeld,
    PartRefused,
    PartStarted,
    RendezvousFound,
)
from spanloom_schemas.log.reasons import Reason

Step = Callable[[RegionState, Attempt, Any], None]


def apply(state: RegionState, event: Any, step: Step) -> None:
    """News of an attempt that is over is dropped, and so is news from a cluster with no live part in it."""
    attempt = state.attempts.get(event.attempt)
    if attempt is None:
        return
    cluster = getattr(event, "cluster", None)
    if cluster is not None and (
        attempt.phase is Phase.CLAIMED or cluster not in attempt.footprint.nodes or cluster in attempt.gone
    ):
        return
    step(state, attempt, event)
    if attempt.job.spec.lost_after_s is not None:
        time_loss(state, attempt)
    settle(state, attempt)


def placed(state: RegionState, event: GangPlaced) -> None:
    job = state.jobs[event.attempt.job]
    footprint = footprint_for(state, job, event.placement)
    phase = Phase.CLAIMED if event.hold_by_s is None else Phase.HOLDING
    charge = {} if job.in_slice else charge_of(event.placement, footprint)
    state.placements += 1
    is_no_larger = event.replaces is not None and footprint.gpus <= job.last_gpus
    serial = job.last_serial if is_no_larger else job.ousted_serial or state.placements
    job.ousted_serial = None
    attempt = Attempt(
        event.attempt, job, event.placement, footprint, charge, phase, event.hold_by_s, footprint.gpus, serial
    )
    job.attempts, job.last_gpus, job.last_serial = event.attempt.number, attempt.gpus, serial
    attempt.is_kept = job.in_slice is None  # its slice is counted instead
    attach(attempt)
    book(state, attempt)
    if phase is Phase.CLAIMED:
        state.claims[attempt] = None
    if (own := job.in_slice) and not own.is_open:  # it closed between the search and this record
        mark_displaced(state, own)
    check_hardware(state, attempt)  # a node may have failed between the search and this record
    settle(state, attempt)
    if (own := job.as_slice) and own.ground is not None and not own.ground.is_kept:
        settle(state, own.ground)


def footprint_for(state: RegionState, job: Job, placement: Placement) -> Footprint:
    if job.in_slice is not None:
        return job.in_slice.pool.footprint_of(placement, job.demand.host)
    return footprint_of(state.federation, placement, job.demand.host)


def attach(attempt: Attempt) -> None:
    if attempt.job.attempt is None:
        attempt.job.attempt = attempt
    else:
        attempt.job.successor = attempt


def book(state: RegionState, attempt: Attempt) -> None:
    state.attempts[attempt.id] = attempt
    attempt.footprint.take()
    if attempt.job.in_slice is not None and attempt.footprint.nodes:
        attempt.job.in_slice.attempts[attempt] = None
    if attempt.charge:
        state.accounts[attempt.job.tenant].charge(attempt.charge)
    if attempt.is_kept:
        state.tenancy.join(attempt)
        state.reservations.count(attempt, 1)


def time_loss(state: RegionState, attempt: Attempt) -> None:
    """A run that opted in is given up in a cluster that has been silent long enough since it began."""
    attempt.give_up = None
    if (after_s := attempt.job.spec.lost_after_s) is not None and attempt.run is not None:
        silent = [
            cluster for cluster in attempt.clusters if cluster in state.silent and cluster not in attempt.gone
        ]
        times = ((max(state.silent_since_s[each], attempt.run.start_s) + after_s, each) for each in silent)
        attempt.give_up = min(times, default=None)


def note_if_shrunken(state: RegionState, attempt: Attempt) -> None:
    job = attempt.job  # a slice grows by rules of its own
    if attempt.is_kept and attempt.gpus < job.spec.gpus and job.spec.preemptible and not job.as_slice:
        state.shrunken[attempt] = None


def on_one_model(demand: Demand, model: str) -> Demand:
    """A checkpoint may not suit another model, so a job keeps the one that it first ran on."""
    return demand if demand.models == (model,) else replace(demand, models=(model,))


def cleared(state: RegionState, attempt: Attempt, event: ClaimCleared) -> None:
    if attempt.phase is Phase.CLAIMED:
        attempt.phase, attempt.deadline_s = Phase.HOLDING, event.hold_by_s


def committed(state: RegionState, attempt: Attempt, event: GangCommitted) -> None:
    if attempt.phase is Phase.HOLDING:
        attempt.phase, attempt.deadline_s = Phase.COMMITTED, event.start_by_s
        attempt.rendezvous = event.rendezvous
        attempt.run = Run(attempt.id, attempt.placement, event.at_s)
        attempt.saved_s = event.at_s
        job, starts_s = attempt.job, state.recent_starts_s
        job.runs.append(attempt.run)
        if job.as_slice is not None:
            job.as_slice.ground = attempt
            state.forget_old_runs(job)
            state.easings += attempt.gpus < job.spec.gpus  # it could not grow while it was starting
        if attempt.gpus:
            job.demand = on_one_model(job.demand, attempt.placement.model)
        note_if_shrunken(state, attempt)
        del starts_s[: bisect_left(starts_s, event.at_s - state.config.policy.min_run_s)]
        insort(starts_s, event.at_s)
        attempt.run.charge = attempt.charge
        _note_use(state, attempt.job, attempt.run, 1)


def _note_use(state: RegionState, job: Job, run: Run, times: int) -> None:
    for account in state.accounts[job.tenant].lineage[:-1]:
        account.history.change(run.charge, times, state.now_s, state.config.policy.half_life_s)
        account.standings.clear()


def aborted(state: RegionState, attempt: Attempt, event: GangAborted | None) -> None:
    if attempt.run is not None or attempt.phase is Phase.ABORTED:
        return
    _note_peer_eviction(state, attempt, event.preempted_by if event else None)
    if attempt.phase is Phase.CLAIMED:  # no edge was told, so none will answer
        attempt.gone = {cluster: PartEnded(cluster, attempt.id, "stopped") for cluster in attempt.clusters}
    attempt.phase, attempt.deadline_s = Phase.ABORTED, None
    if attempt is attempt.job.successor:
        attempt.job.successor = None
    else:
        attempt.job.attempt = None


def abandon(state: RegionState, attempt: Attempt) -> None:
    """For an attempt that has not run, of a job that has ended."""
    aborted(state, attempt, None)
    settle(state, attempt)


def stopped(state: RegionState, attempt: Attempt, event: GangStopped) -> None:
    if attempt.phase is Phase.COMMITTED and (run := attempt.run):
        run.ended_by, run.reason, run.preempted_by = event.ended_by, event.reason, event.preempted_by
        # A slice has nothing to save. Its GPUs stay booked while the jobs on them do.
        attempt.deadline_s = None if attempt.job.as_slice else event.save_by_s
        attempt.phase = Phase.STOPPING if attempt.deadline_s is None else Phase.CHECKPOINTING
        _note_peer_eviction(state, attempt, event.preempted_by)
        if event.reason is not None and event.reason.code == "defragmented":
            state.moves.add(event.at_s, attempt.gpus)


def _note_peer_eviction(state: RegionState, victim: Attempt, taker_id: str | None) -> None:
    """Taking one's share from a peer jumps no reservation, or fair share and its holder would take turns."""
    taker = state.jobs[taker_id] if taker_id else None
    if taker is None or victim.job.in_slice is not None:
        return
    if taker.tenant != victim.job.tenant and taker.class_rank == victim.job.class_rank:
        taker.ousted_serial = min(taker.ousted_serial or victim.serial, victim.serial)
        state.took_a_turn.add(taker.id)


def grace_expired(state: RegionState, attempt: Attempt, event: GraceExpired) -> None:
    _end_grace(attempt)


def cancel(state: RegionState, attempt: Attempt, reason: Reason) -> None:
    if attempt.run is not None and attempt.run.ended_by is None:
        attempt.run.ended_by, attempt.run.reason = "cancelled", reason
    attempt.phase, attempt.deadline_s = Phase.STOPPING, None
    settle(state, attempt)


def released(state: RegionState, attempt: Attempt, event: GangReleased) -> None:
    if attempt.all_gone and (run := attempt.run):
        if run.ended_by != event.ended_by:
            run.ended_by, run.reason, run.preempted_by = event.ended_by, None, None
        job = attempt.job
        _note_use(state, job, run, -1)
        run.end_s, run.charge = event.at_s, {}
        job.attempt, job.successor = job.successor, None


def rendezvous_found(state: RegionState, attempt: Attempt, event: RendezvousFound) -> None:
    attempt.rendezvous = event.rendezvous


def addresses_found(state: RegionState, attempt: Attempt, event: AddressesFound) -> None:
    attempt.addresses[event.cluster] = event.addresses


def news_dated(state: RegionState, event: ReportsDated) -> None:
    for attempt, has_saved in state.undated.items():
        if has_saved:
            attempt.saved_s = event.at_s
        if state.slowed.get(attempt, 0) is None:
            state.slowed[attempt] = event.at_s
    state.undated.clear()


def part_held(state: RegionState, attempt: Attempt, event: PartHeld) -> None:
    if attempt.phase is Phase.HOLDING:
        attempt.held[event.cluster] = event.hold
        attempt.rendezvous = attempt.rendezvous or event.rendezvous


def part_started(state: RegionState, attempt: Attempt, event: PartStarted | PartEnded) -> None:
    if attempt.run is not None:
        attempt.started.add(event.cluster)
        if isinstance(event, PartStarted) and event.workers:
            attempt.run.seen.update((each.worker, each) for each in event.workers)
    if attempt.phase is Phase.COMMITTED and attempt.all_started:
        attempt.deadline_s = None
        if attempt.job.back_off is None:  # or else it is a slice that has yet to grow
            attempt.job.setbacks = 0


def part_gone(state: RegionState, attempt: Attempt, event: PartEnded | PartRefused) -> None:
    attempt.gone[event.cluster] = event
    if isinstance(event, PartEnded) and attempt.run is not None:
        attempt.run.exit_codes.update(event.exit_codes)
        if event.outcome == "failed" and attempt.run.ended_by is None and attempt.first_setback() is event:
            attempt.run.failed_worker = event.failed_worker
        if event.outcome == "finished":
            part_started(state, attempt, event)


def checkpoint_polled(state: RegionState, attempt: Attempt, event: CheckpointPolled) -> None:
    attempt.polls = True


def checkpoint_saved(state: RegionState, attempt: Attempt, event: CheckpointSaved) -> None:
    if attempt.run is not None and event.path is not None:
        attempt.job.resume_from = event.path
    if attempt.phase is Phase.COMMITTED:
        attempt.has_saved = state.undated[attempt] = True
    if event.final:
        _end_grace(attempt)


def _end_grace(attempt: Attempt) -> None:
    if attempt.phase is Phase.CHECKPOINTING:
        attempt.phase, attempt.deadline_s = Phase.STOPPING, None
