"""The state as plain data, and back. A snapshot and the log's tail give what a full replay gives."""

from copy import copy
from typing import Any

from msgspec.structs import astuple, replace

from spanloom_gateway.core.evolve import accounting, dependencies, gangs, gpu_time, jobs, region, slices
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.state.arrays import as_array
from spanloom_gateway.core.state.exclusive import gang_charge
from spanloom_gateway.core.state.job import Attempt, Job, Membership, Phase, Placements, Retries, Run
from spanloom_gateway.core.state.offenders import Offenders
from spanloom_gateway.core.state.region import LogIdentity, RegionState
from spanloom_gateway.core.state.resources import Tally
from spanloom_gateway.core.state.saving import update_unsaved_since
from spanloom_gateway.core.state.services import ServiceKind, as_service
from spanloom_gateway.core.state.slices import as_slice
from spanloom_gateway.core.topology.bits import members
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import Node, node_type
from spanloom_schemas.log.decisions import EntryBegan, JobReserved, NodesDrained, RegionConfigured
from spanloom_schemas.log.observations import InventoryReported, NodesRestricted, Restriction
from spanloom_schemas.log.saved_state import (
    SavedAttempt,
    SavedCluster,
    SavedEntry,
    SavedHistory,
    SavedJob,
    SavedReservation,
    SavedRun,
    SavedSlice,
    SavedState,
    Saving,
)
from spanloom_schemas.values import from_milli

# These fields have the same names and meanings in the state and in a snapshot.
_RUN_FIELDS = SavedRun.__struct_fields__
_JOB_FIELDS = ("priority", "suspended", "outcome", "reason", "resume_from")
_ATTEMPT_FIELDS = tuple({*SavedAttempt.__struct_fields__} - {"phase", "booked", "is_kept"})


def _fields(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def save(state: RegionState) -> SavedState:
    """Returns the state as data that shares its containers, so encode that before the next event."""
    federation, attempts, by_age = state.federation, state.attempts, state.jobs.by_age
    return SavedState(
        log_id=state.log.id,
        incarnation=state.log.incarnation,
        format=state.log.format,
        now_s=state.now_s,
        config=state.config,
        tokens=list(state.tokens.values()),
        clusters={name: _save_cluster(cluster) for name, cluster in state.clusters.items()},
        chunks=federation.chunks,
        links=list(federation.spine.links),
        link_reports={cluster: list(links.values()) for cluster, links in federation.spine.reports.items()},
        verdicts=list(state.verdicts.values()),
        nic_verdicts=list(state.nic_verdicts.values()),
        blamed=[failure for each in state.offenders.values() for failure in each.failures],
        judged=[event for each in state.offenders.values() for event in each.judged.values()],
        silent_since_s=state.contact.silent_since_s,
        jobs=[_save_job(job) for job in by_age],
        finished=[job.id for job in state.jobs.finished],
        attempts=[_save_attempt(attempt) for attempt in attempts.values()],
        fabric=state.fabric.save(),
        slices=[
            SavedSlice(slice_.job.id, slice_.backing.id if slice_.backing else None, slice_.idle_since_s)
            for slice_ in filter(None, map(as_slice, by_age))
        ],
        unsuccessful={job.id: array.unsuccessful for job in by_age if (array := as_array(job))},
        claims=[attempt.id for attempt in attempts.claims],
        leaving=[attempt.id for attempt in attempts.leaving],
        slowed=[(attempt.id, since_s) for attempt, since_s in attempts.throttled.items()],
        undated=[(attempt.id, saved) for attempt, saved in attempts.undated.items()],
        reservations=[
            SavedReservation(reservation.job.id, tenant, model, reservation.since, reservation.place)
            for (tenant, model), reservation in state.reservations.by_key.items()
        ],
        histories={
            path: SavedHistory(
                account.history.running.total(), account.history.last_average, account.history.as_of_s
            )
            for path, account in state.accounts.items()
        },
        moves=list(attempts.recent_moves),
        submissions=state.jobs.submissions,
        placements=attempts.placements,
        unconfirmed=sorted(state.contact.unconfirmed),
        unknown_parts=[report for report, _ in state.contact.unknown_parts.values()],
        recent_starts_s=attempts.recent_starts_s,
        vetting=state.vetting.save(),
        ledger=state.ledger.save(),
        calendar=[
            SavedEntry(replace(entry.added, nodes=entry.names), entry.has_begun)
            for entry in state.calendar.values()
        ],
        took_a_turn=sorted(state.jobs.preempted_peers),
    )


def _save_cluster(cluster: Cluster) -> SavedCluster:
    nodes = cluster.nodes.values()
    return SavedCluster(
        cluster.inventory,
        departed={node.name: node.type.profile for node in nodes if node.leaf is None},
        restrictions=[
            _restriction(node)
            for node in nodes
            if node.closed is not None or node.foreign or node.missing or any(node.foreign_host)
        ],
        drained=[node.name for node in nodes if node.drained],
    )


def _restriction(node: Node) -> Restriction:
    cpus, memory_gib, _ = map(from_milli, node.foreign_host)
    return Restriction(node.name, node.closed, tuple(members(node.foreign)), cpus, memory_gib, node.missing)


def _save_job(job: Job) -> SavedJob:
    membership, placements, retries = job.membership, job.placements, job.retries
    limit_s = job.spec.time_limit_s
    return SavedJob(
        submission=job.submission,
        runs=[SavedRun(**_fields(run, _RUN_FIELDS)) for run in job.runs],
        gpus=job.spec.gpus,
        array=(membership.array.id, membership.array_index) if membership.array else None,
        number=job.number,
        attempts=placements.count,
        last_gpus=placements.last_gpus,
        last_serial=placements.last_serial,
        setbacks=retries.failed_starts,
        retries_used=retries.used,
        back_off=retries.back_off,
        as_service=as_service(job),
        as_replica=membership.replica,
        dependencies=None if membership.array else job.dependencies,
        saving=job.saving,
        gpu_time=job.gpu_time,
        time_limit_s=None if limit_s == job.submission.spec.time_limit_s else limit_s or 0,
        **_fields(job, _JOB_FIELDS),
    )


def _save_attempt(attempt: Attempt) -> SavedAttempt:
    return SavedAttempt(
        phase=attempt.phase.value,
        booked=list(attempt.footprint.nodes),
        is_kept=attempt.is_active,
        **_fields(attempt, _ATTEMPT_FIELDS),
    )


def restore(saved: SavedState, max_finished_jobs: int | None = None) -> RegionState:
    """Builds the hardware through the events that would have made it, and then adds the jobs."""
    state = RegionState(max_finished_jobs)
    evolve(state, RegionConfigured(saved.now_s, "", saved.config))
    _restore_hardware(state, saved)
    _restore_offenders(state, saved)
    state.log = LogIdentity(saved.log_id, saved.incarnation, saved.format)
    state.tokens = {token.token: token for token in saved.tokens}
    for path, stored in saved.histories.items():
        history = state.accounts[path].history
        running, history.last_average, history.as_of_s = astuple(stored)
        history.running = Tally(running)
    _restore_jobs(state, saved)
    _restore_attempts(state, saved)
    state.vetting.restore(saved.vetting, state.jobs)
    for report in saved.unknown_parts:
        evolve(state, replace(report, incarnation=state.log.incarnation))
    state.contact.unconfirmed = set(saved.unconfirmed)
    for job in state.jobs.by_age:
        jobs.renew_demand(state, job)
    state.jobs.preempted_peers = set(saved.took_a_turn)
    _restore_ledger(state, saved)
    return state


def _restore_ledger(state: RegionState, saved: SavedState) -> None:
    """Replaces what restoring the jobs has counted. A snapshot with no ledger begins one."""
    if saved.ledger is None:
        state.ledger.since_s, state.ledger.built_gpus = saved.now_s, state.federation.built_gpus
        for attempt in state.attempts.values():
            if attempt.run is not None and attempt.run.end_s is None:
                gpu_time.run_began(state, attempt)
        return
    state.ledger.restore(saved.ledger)
    for job in saved.jobs:
        if own := job.gpu_time:
            own = replace(own, redone=dict(own.redone), overhead=dict(own.overhead))
            state.jobs[job.submission.job].gpu_time = own


def _restore_hardware(state: RegionState, saved: SavedState) -> None:
    federation = state.federation
    for between in saved.links:
        federation.spine.add(*between)
    for name, links in saved.link_reports.items():
        federation.report_links(name, links)
    for name, cluster in saved.clusters.items():
        evolve(state, InventoryReported(name, cluster.inventory))
        for node, profile in cluster.departed.items():
            state.clusters[name].nodes[node] = Node(name, node, node_type(profile, False))
        evolve(state, NodesRestricted(name, tuple(cluster.restrictions)))
        evolve(state, NodesDrained(saved.now_s, "", name, tuple(cluster.drained), True))
    # A whole node's verdict replaces those of its GPUs, so it goes first.
    for verdict in sorted(saved.verdicts, key=lambda verdict: verdict.gpu is not None):
        evolve(state, verdict)
    for nic_verdict in saved.nic_verdicts:
        evolve(state, nic_verdict)
    for entry in saved.calendar:
        evolve(state, replace(entry.added, at_s=saved.now_s))
        state.calendar[entry.added.spec.name].added = entry.added
        if entry.has_begun:
            evolve(state, EntryBegan(saved.now_s, entry.added.spec.name))
    federation.chunks = saved.chunks
    state.contact.silent_since_s = saved.silent_since_s
    state.silent.update(saved.silent_since_s)


def _restore_offenders(state: RegionState, saved: SavedState) -> None:
    for failure in saved.blamed:
        state.offenders.setdefault(failure.cluster, Offenders()).blame(failure)
    for judged in saved.judged:
        region.node_judged(state, judged)


def _restore_jobs(state: RegionState, saved: SavedState) -> None:
    state.jobs.submissions = saved.submissions
    for job in saved.jobs:
        _restore_job(state, job)
    for job_id in saved.finished:
        state.jobs.finish(state.jobs[job_id])
    for job_id, unsuccessful in saved.unsuccessful.items():
        if array := as_array(state.jobs[job_id]):
            array.unsuccessful = unsuccessful
    for held in saved.reservations:
        event = JobReserved(
            saved.now_s, held.job, held.tenant, () if held.model is None else (held.model,), held.place
        )
        state.reservations.make(state.jobs[held.job], event, held.since)


def _restore_job(state: RegionState, saved: SavedJob) -> None:
    membership = Membership(replica=saved.as_replica)
    if saved.array is not None:
        membership.array, membership.array_index = state.jobs.get(saved.array[0]), saved.array[1]
    job = jobs.new_job(state, saved.submission, saved.number, membership)
    for name, value in _fields(saved, _JOB_FIELDS).items():
        setattr(job, name, value)
    job.runs = [Run(**_fields(run, _RUN_FIELDS)) for run in saved.runs]
    job.placements = Placements(saved.attempts, saved.last_gpus, saved.last_serial)
    job.saving = copy(saved.saving) if saved.saving else Saving()
    job.retries = Retries(saved.back_off, saved.setbacks, saved.retries_used)
    own = saved.dependencies
    dependencies.attach(state, job, own and replace(own, awaited=list(own.awaited)))
    if saved.as_service is not None:
        job.kind = ServiceKind(saved.as_service)
        jobs.measure(state, job)
    if saved.time_limit_s is not None:
        jobs.set_time_limit(job, saved.time_limit_s)
    if saved.gpus != job.spec.gpus:
        jobs.resize(job, saved.gpus)
    if job.outcome is None:
        jobs.join_parents(job)


def _restore_attempts(state: RegionState, saved: SavedState) -> None:
    attempts = state.attempts
    attempts.placements, attempts.recent_starts_s = saved.placements, saved.recent_starts_s
    attempts.recent_moves.extend(saved.moves)
    for stored in saved.attempts:
        _restore_attempt(state, stored)
    for stored_slice in saved.slices:
        if slice_ := as_slice(state.jobs[stored_slice.job]):
            slice_.backing = attempts[stored_slice.ground] if stored_slice.ground else None
            slice_.idle_since_s = stored_slice.idle_since_s
            slices.mark_displaced(state, slice_.job)
    state.fabric.restore(saved.fabric, attempts.values())
    attempts.claims = {attempts[key]: None for key in saved.claims}
    attempts.leaving = {attempts[key]: None for key in saved.leaving}
    for attempt in attempts.values():
        accounting.check_hardware(state, attempt)
    attempts.throttled = {attempts[key]: since_s for key, since_s in saved.slowed}
    attempts.undated = {attempts[key]: has_saved for key, has_saved in saved.undated if key in attempts}


def _restore_attempt(state: RegionState, saved: SavedAttempt) -> None:
    job, phase = state.jobs[saved.id.job], Phase(saved.phase)
    footprint = slices.footprint_for(state, job, saved.placement)
    if job.is_charged and saved.booked and phase is not Phase.ABORTED:
        saved = replace(saved, charge=gang_charge(saved.placement, footprint, saved.charge))
    for cluster in footprint.nodes.keys() - saved.booked:
        del footprint.nodes[cluster]
    if not footprint.nodes:
        footprint.links.clear()
    attempt = Attempt(
        job=job, footprint=footprint, phase=phase, is_active=saved.is_kept, **_fields(saved, _ATTEMPT_FIELDS)
    )
    if (slice_ := as_slice(job)) and phase is Phase.ABORTED and attempt.all_gone:
        attempt.footprint = slice_.hosted_footprint(footprint)
    attempt.run = next((run for run in job.runs if run.attempt == saved.id), None)
    if phase is not Phase.ABORTED:
        gangs.attach(attempt)
    accounting.book(state, attempt)
    gangs.note_silence(state, attempt)
    state.attempts.changed[attempt.id] = None
    if attempt.run is not None:
        gangs.index_if_shrunk(state, attempt)
        job.saving.answers |= attempt.polls  # all that a snapshot of format 1 knows
        update_unsaved_since(attempt)
