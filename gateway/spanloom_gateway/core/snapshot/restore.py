"""Builds a state from a snapshot: the hardware through the events that would have made it, then the jobs."""

from msgspec.structs import replace

from spanloom_gateway.core.evolve import evolve, gangs, jobs
from spanloom_gateway.core.evolve.holdings import check_hardware
from spanloom_gateway.core.evolve.slices import mark_displaced
from spanloom_gateway.core.job import Attempt, Phase, Run
from spanloom_gateway.core.snapshot.save import ATTEMPT_FIELDS, JOB_FIELDS, RUN_FIELDS, fields_of
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.node import Node, node_type
from spanloom_schemas.log.decisions import JobReserved, NodesDrained, RegionConfigured
from spanloom_schemas.log.observations import InventoryReported, NodesRestricted
from spanloom_schemas.log.snapshot import SavedAttempt, SavedJob, SavedState


def restore(saved: SavedState, max_finished_jobs: int | None = None) -> RegionState:
    state = RegionState(max_finished_jobs)
    evolve(state, RegionConfigured(saved.now_s, "", saved.config))
    _restore_hardware(state, saved)
    state.log_id, state.incarnation, state.format = saved.log_id, saved.incarnation, saved.format
    state.tokens = {token.token: token for token in saved.tokens}
    state.submissions, state.placements = saved.submissions, saved.placements
    state.recent_starts_s = saved.recent_starts_s
    state.moves.counted.extend(saved.moves)
    for path, history in saved.histories.items():
        own = state.accounts[path].history
        own.running, own.last_average, own.as_of_s = history.running, history.average, history.as_of_s
    for job in saved.jobs:
        _restore_job(state, job)
    state.finished = {state.jobs[job]: None for job in saved.finished}
    for each in saved.reservations:
        event = JobReserved(saved.now_s, each.job, each.tenant, () if each.model is None else (each.model,))
        state.reservations.make(state.jobs[each.job], event, each.since)
    for attempt in saved.attempts:
        _restore_attempt(state, attempt)
    _restore_groups(state, saved)
    attempts = state.attempts
    state.fabric.restore(saved.fabric, attempts.values())
    state.claims = {attempts[each]: None for each in saved.claims}
    state.leaving = {attempts[each]: None for each in saved.leaving}
    for attempt_id in attempts:
        check_hardware(state, attempts[attempt_id])
    state.slowed = {attempts[each]: since_s for each, since_s in saved.slowed}
    state.undated = {attempts[each]: has_saved for each, has_saved in saved.undated if each in attempts}
    for report in saved.unknown_parts:
        evolve(state, replace(report, incarnation=state.incarnation))
    state.unconfirmed = set(saved.unconfirmed)
    for own_job in state.jobs_by_age:
        jobs.renew_demand(state, own_job)
    state.took_a_turn = set(saved.took_a_turn)
    return state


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
    for verdict in sorted(saved.verdicts, key=lambda each: each.gpu is not None):
        evolve(state, verdict)
    federation.chunks = saved.chunks
    state.silent_since_s = saved.silent_since_s
    state.silent.update(saved.silent_since_s)


def _restore_job(state: RegionState, saved: SavedJob) -> None:
    job = jobs.new_job(state, saved.submission, saved.number)
    for name, value in fields_of(saved, JOB_FIELDS).items():
        setattr(job, name, value)
    job.runs = [Run(**fields_of(run, RUN_FIELDS)) for run in saved.runs]
    if job.as_slice is not None:
        jobs.resize(job, saved.gpus)
    if saved.array is not None and (whole := state.jobs.get(saved.array[0])) and whole.as_array:
        job.in_array = (whole.as_array, saved.array[1])
    if job.outcome is None:
        jobs.enrol(job)


def _restore_groups(state: RegionState, saved: SavedState) -> None:
    for each in saved.slices:
        if own := state.jobs[each.job].as_slice:
            own.ground = state.attempts[each.ground] if each.ground else None
            own.idle_since_s = each.idle_since_s
            mark_displaced(state, own)
    for job, unsuccessful in saved.unsuccessful.items():
        if array := state.jobs[job].as_array:
            array.unsuccessful = unsuccessful


def _restore_attempt(state: RegionState, saved: SavedAttempt) -> None:
    job = state.jobs[saved.id.job]
    footprint = gangs.footprint_for(state, job, saved.placement)
    for cluster in footprint.nodes.keys() - saved.booked:
        del footprint.nodes[cluster]
    if not footprint.nodes:
        footprint.links.mbps.clear()
    if (
        job.as_slice is not None
        and saved.phase == "aborted"
        and len(saved.gone) == len(saved.placement.parts)
    ):
        footprint = job.as_slice.under_jobs(footprint)
    attempt = Attempt(
        id=saved.id,
        job=job,
        footprint=footprint,
        phase=Phase(saved.phase),
        **fields_of(saved, ATTEMPT_FIELDS),
    )
    attempt.run = next((run for run in job.runs if run.attempt == saved.id), None)
    if attempt.phase is not Phase.ABORTED:
        gangs.attach(attempt)
    gangs.book(state, attempt)
    gangs.time_loss(state, attempt)
    state.changed[attempt.id] = None
    if attempt.run is not None:
        gangs.note_if_shrunken(state, attempt)
