"""Events about one attempt, from its placement until all that it held is free."""

from bisect import bisect_left, insort
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.evolve import gpu_time, saving, slices
from spanloom_gateway.core.evolve.accounting import book, check_hardware, settle
from spanloom_gateway.core.state.exclusive import gang_charge
from spanloom_gateway.core.state.job import Attempt, Job, Phase, Placements, Run
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import may_have_saved, save_interval_s, update_unsaved_since
from spanloom_gateway.core.state.slices import as_slice
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_schemas.log.decisions import (
    ClaimCleared,
    GangAborted,
    GangCommitted,
    GangPlaced,
    GangReleased,
    GangStopped,
    GraceExpired,
    RunStalled,
)
from spanloom_schemas.log.gang import Devices, Placement
from spanloom_schemas.log.observations import (
    AddressesFound,
    CheckpointPolled,
    CheckpointSaved,
    PartEnded,
    PartEvicted,
    PartHeld,
    PartRefused,
    PartStarted,
    ProgressChanged,
    RendezvousFound,
    WorkerFailed,
)
from spanloom_schemas.log.reasons import Reason

Step = Callable[[RegionState, Attempt, Any], None]
_NAME = attrgetter("name")


def apply(state: RegionState, event: Any, step: Step) -> None:
    """Applies a step to the event's attempt, unless that is over or the reporting cluster's part is."""
    attempt = state.attempts.get(event.attempt)
    if attempt is None:
        return
    cluster = getattr(event, "cluster", None)
    if cluster is not None and (
        attempt.phase.is_claimed or cluster not in attempt.footprint.nodes or cluster in attempt.gone
    ):
        return
    step(state, attempt, event)
    if state.federation.silent or attempt.job.spec.lost_after_s is not None:
        note_silence(state, attempt)
    # These two change no assignment, and are half of a start's events.
    settle(state, attempt, concerns_edges=step not in (part_held, part_started))


def placed(state: RegionState, event: GangPlaced) -> None:
    job = state.jobs[event.attempt.job]
    footprint = slices.footprint_for(state, job, event.placement)
    _share_values(event.placement, footprint)
    phase = Phase.CLAIMED if event.hold_by_s is None else Phase.HOLDING
    charge = gang_charge(event.placement, footprint) if job.is_charged else {}
    state.attempts.placements += 1
    before, gpus = job.placements, footprint.gpus
    is_no_larger = event.replaces is not None and gpus <= before.last_gpus
    serial = before.last_serial if is_no_larger else before.inherited_serial or state.attempts.placements
    job.placements = Placements(event.attempt.number, gpus, serial)
    attempt = Attempt(
        event.attempt, job, event.placement, footprint, charge, phase, event.hold_by_s, gpus, serial
    )
    attempt.is_active = job.is_charged
    attach(attempt)
    book(state, attempt)
    if phase.is_claimed:
        state.attempts.claims[attempt] = None
    if job.involves_slice:
        slices.displace_if_closed(state, job)
    check_hardware(state, attempt)  # a node may have failed between the search and this record
    settle(state, attempt)
    if job.involves_slice and (backing := slices.leaving_backing(as_slice(job))):
        settle(state, backing)


def _share_values(placement: Placement, footprint: Footprint) -> None:
    """Swaps decoded names and devices for equal ones that are held anyway, or each run would keep its own."""
    placement.devices[:] = map(_interned, placement.devices)
    for part in placement.parts:
        if len(part.nodes) > 1:
            part.nodes[:] = map(_NAME, footprint.nodes[part.cluster].nodes)


@lru_cache(maxsize=1024)
def _interned(devices: Devices) -> Devices:
    return devices


def attach(attempt: Attempt) -> None:
    if attempt.job.attempt is None:
        attempt.job.attempt = attempt
    else:
        attempt.job.successor = attempt


def note_silence(state: RegionState, attempt: Attempt) -> None:
    """Notes a run's silent clusters, and when one with `lost_after_s` is to be given up there."""
    attempt.give_up, attempt.silent = None, ()
    if state.silent and attempt.run is not None:
        attempt.silent = tuple(cluster for cluster in attempt.clusters if cluster in state.silent)
    if (after_s := attempt.job.spec.lost_after_s) is not None and attempt.run is not None:
        times = (
            (max(state.contact.silent_since_s[cluster], attempt.run.start_s) + after_s, cluster)
            for cluster in attempt.silent
            if cluster not in attempt.gone
        )
        attempt.give_up = min(times, default=None)


def index_if_shrunk(state: RegionState, attempt: Attempt) -> None:
    job = attempt.job  # a slice grows by rules of its own
    if attempt.is_active and attempt.gpus < job.spec.gpus and job.spec.preemptible and not as_slice(job):
        state.attempts.shrunk[attempt] = None


def on_one_model(job: Job, demand: Demand) -> Demand:
    """Pins a slice, or a job that saves, to its GPU model, since a checkpoint may not suit another."""
    if not (job.runs and job.spec.gpus and (job.spec.kind == "slice" or may_have_saved(job))):
        return demand
    models = (job.runs[-1].placement.model,)
    is_pinned = demand.models == models and not demand.cannot_save
    return demand if is_pinned else replace(demand, models=models, cannot_save=False)


def cleared(state: RegionState, attempt: Attempt, event: ClaimCleared) -> None:
    if attempt.phase is Phase.CLAIMED:
        attempt.phase, attempt.deadline_s = Phase.HOLDING, event.hold_by_s


def committed(state: RegionState, attempt: Attempt, event: GangCommitted) -> None:
    if attempt.phase is not Phase.HOLDING:
        return
    job, starts_s = attempt.job, state.attempts.recent_starts_s
    attempt.phase, attempt.deadline_s = Phase.COMMITTED, event.start_by_s
    attempt.rendezvous, attempt.saved_s = event.rendezvous, event.at_s
    attempt.run = Run(attempt.id, attempt.placement, event.at_s, charge=attempt.charge)
    job.runs.append(attempt.run)
    if len(job.runs) > 1:
        state.jobs.forget_old_runs(job)
    if job.involves_slice:
        slices.committed(state, attempt)
    job.demand = on_one_model(job, job.demand)
    update_unsaved_since(attempt)
    index_if_shrunk(state, attempt)
    del starts_s[: bisect_left(starts_s, event.at_s - state.config.policy.min_run_s)]
    insort(starts_s, event.at_s)
    _record_usage(state, job, attempt.run, 1)
    gpu_time.run_began(state, attempt)


def _record_usage(state: RegionState, job: Job, run: Run, times: int) -> None:
    for account in state.tenancy.accounts[job.tenant].lineage[:-1]:
        account.history.change(run.charge, times, state.now_s, state.config.policy.half_life_s)
        account.cached_usage.clear()


def aborted(state: RegionState, attempt: Attempt, event: GangAborted | None) -> None:
    if attempt.run is not None or attempt.phase is Phase.ABORTED:
        return
    _note_peer_preemption(state, attempt, event.preempted_by if event else None)
    if attempt.phase is Phase.CLAIMED:  # no edge was told, so none will answer
        attempt.gone = {cluster: PartEnded(cluster, attempt.id, "stopped") for cluster in attempt.clusters}
    attempt.phase, attempt.deadline_s = Phase.ABORTED, None
    if attempt is attempt.job.successor:
        attempt.job.successor = None
    else:
        attempt.job.attempt = None


def abandon(state: RegionState, attempt: Attempt) -> None:
    """Aborts an attempt that has not run, with no event of its own: its job ended, or its log was lost."""
    aborted(state, attempt, None)
    settle(state, attempt)


def stopped(state: RegionState, attempt: Attempt, event: GangStopped) -> None:
    if attempt.phase is Phase.COMMITTED and (run := attempt.run):
        run.ended_by, run.reason, run.preempted_by = event.ended_by, event.reason, event.preempted_by
        attempt.deadline_s = event.save_by_s if attempt.job.kind.gets_grace else None
        attempt.asked_s = None if attempt.deadline_s is None else event.at_s
        attempt.phase = Phase.STOPPING if attempt.deadline_s is None else Phase.CHECKPOINTING
        _note_peer_preemption(state, attempt, event.preempted_by)
        if event.reason is not None and event.reason.code == "defragmented":
            state.attempts.count_move(event.at_s, attempt.gpus)


def _note_peer_preemption(state: RegionState, victim: Attempt, preemptor_id: str | None) -> None:
    """Gives a job that preempts a peer the victim's serial, so that it does not count as backfill.

    Otherwise fair share and a reservation's holder would evict each other in turn.
    """
    job = state.jobs[preemptor_id] if preemptor_id and victim.job.is_charged else None
    if job and job.tenant != victim.job.tenant and job.class_rank == victim.job.class_rank:
        job.placements.inherited_serial = min(job.placements.inherited_serial or victim.serial, victim.serial)
        state.jobs.preempted_peers.add(job.id)


def end_grace(state: RegionState, attempt: Attempt, event: GraceExpired | CheckpointSaved) -> None:
    if attempt.phase is Phase.CHECKPOINTING:
        if isinstance(event, GraceExpired):
            saving.overran_its_grace(attempt)
        attempt.phase, attempt.deadline_s = Phase.STOPPING, None


def cancel(state: RegionState, attempt: Attempt, reason: Reason) -> None:
    if attempt.run is not None and attempt.run.ended_by is None:
        attempt.run.ended_by, attempt.run.reason = "cancelled", reason
    attempt.phase, attempt.deadline_s = Phase.STOPPING, None
    settle(state, attempt)


def released(state: RegionState, attempt: Attempt, event: GangReleased) -> None:
    if attempt.all_gone and (run := attempt.run):
        if run.ended_by != event.ended_by:
            run.ended_by, run.reason, run.preempted_by = event.ended_by, event.reason, None
        job = attempt.job
        _record_usage(state, job, run, -1)
        if job.retries.used and job.made_progress(run):
            job.retries.used = 0
        saving.released(attempt, event.at_s)
        gpu_time.run_ended(state, attempt, run)
        run.end_s, run.charge = event.at_s, {}
        job.attempt, job.successor = job.successor, None


def rendezvous_found(state: RegionState, attempt: Attempt, event: RendezvousFound) -> None:
    attempt.rendezvous = event.rendezvous


def addresses_found(state: RegionState, attempt: Attempt, event: AddressesFound) -> None:
    attempt.addresses[event.cluster] = event.addresses


def part_held(state: RegionState, attempt: Attempt, event: PartHeld) -> None:
    if attempt.phase is Phase.HOLDING:
        attempt.held[event.cluster] = event.hold
        attempt.rendezvous = attempt.rendezvous or event.rendezvous


def part_started(state: RegionState, attempt: Attempt, event: PartStarted | PartEnded) -> None:
    if attempt.run is not None:
        attempt.started.add(event.cluster)
        if isinstance(event, PartStarted) and event.workers:
            attempt.run.seen.update((seen.worker, seen) for seen in event.workers)
    if attempt.is_running:
        attempt.deadline_s = None
        if attempt.job.retries.back_off is None:  # or else it is a slice that has yet to grow
            attempt.job.retries.failed_starts = 0


def part_evicted(state: RegionState, attempt: Attempt, event: PartEvicted) -> None:
    if attempt.phase is Phase.COMMITTED and attempt.eviction is None:
        message = f"moved off node {event.node} in {event.cluster}, which Kubernetes is draining"
        attempt.eviction = Reason("drained", message)


def progress_changed(state: RegionState, attempt: Attempt, event: ProgressChanged) -> None:
    _note_step(attempt, event.step)
    others = tuple(part for part in attempt.stalled_parts if part.cluster != event.cluster)
    attempt.stalled_parts = (*others, event) if event.quiet_s or event.idle_s else others
    if attempt.stall_found() is None:
        attempt.stall = None


def stalled(state: RegionState, attempt: Attempt, event: RunStalled) -> None:
    if attempt.stall_found():  # progress may have been logged since the decision was made
        attempt.stall = event.reason


def _note_step(attempt: Attempt, step: int | None) -> None:
    if step is not None and (run := attempt.run):
        run.last_step = max(step, run.last_step or 0)


def worker_failed(state: RegionState, attempt: Attempt, event: WorkerFailed) -> None:
    if attempt.phase is Phase.COMMITTED and attempt.run and attempt.first_cause() is None:
        attempt.crash, attempt.run.failed_worker = event, event.worker


def part_gone(state: RegionState, attempt: Attempt, event: PartEnded | PartRefused) -> None:
    attempt.gone[event.cluster] = event
    if isinstance(event, PartRefused):
        state.vetting.doubt(attempt.job, event.cluster)
    if isinstance(event, PartEnded) and attempt.run is not None:
        attempt.run.exit_codes.update(event.exit_codes)
        _note_step(attempt, event.step)
        if event.outcome == "failed" and attempt.run.ended_by is None and attempt.first_cause() is event:
            attempt.run.failed_worker = event.failed_worker
        if event.outcome == "finished":
            part_started(state, attempt, event)


def checkpoint_polled(state: RegionState, attempt: Attempt, event: CheckpointPolled) -> None:
    saving.polled(state, attempt)
    attempt.job.demand = on_one_model(attempt.job, attempt.job.demand)


def checkpoint_saved(state: RegionState, attempt: Attempt, event: CheckpointSaved) -> None:
    _note_step(attempt, event.step)
    if attempt.run is not None and (event.path is not None or event.step is not None):
        attempt.run.saved_path, attempt.run.saved_step = event.path, event.step
    if attempt.run is not None and event.path is not None:
        attempt.job.resume_from = event.path
    if attempt.phase is Phase.COMMITTED:
        attempt.has_saved = state.attempts.undated[attempt] = True
    else:
        gpu_time.saved_for_stop(state, attempt)
    if event.final:
        saving.acknowledged(attempt)
        end_grace(state, attempt, event)
    elif save_interval_s(attempt.job) is not None:
        state.reports += 1
    attempt.job.demand = on_one_model(attempt.job, attempt.job.demand)
