"""A scheduling round: its steps in order, and when the next one is due."""

from collections.abc import Iterator
from math import inf

from spanloom_gateway.core.decide.calendar.jobs import schedule_entries
from spanloom_gateway.core.decide.calendar.keeping import keep_calendar
from spanloom_gateway.core.decide.circuits import plan_fabric
from spanloom_gateway.core.decide.claims import advance_claims
from spanloom_gateway.core.decide.containment import failure
from spanloom_gateway.core.decide.dependencies import DependantLifecycle
from spanloom_gateway.core.decide.lifecycle import Lifecycle
from spanloom_gateway.core.decide.memory import LeaderMemory, QueueRest
from spanloom_gateway.core.decide.offenders import judge_nodes, next_review_s
from spanloom_gateway.core.decide.preemption.fair_share import next_min_run_end_s
from spanloom_gateway.core.decide.scheduler.loop import schedule
from spanloom_gateway.core.decide.scheduler.region import RegionPolicy, next_defrag_chance_s
from spanloom_gateway.core.decide.scheduler.relocation import (
    grow_elastic_jobs,
    leave_bad_hardware,
    may_grow_at_s,
    may_leave_throttled_at_s,
    repair_faulted,
)
from spanloom_gateway.core.decide.services.controller import ReplicaLifecycle, Scaling, reconcile_services
from spanloom_gateway.core.decide.services.scale_down import shed_replicas_over_ceilings
from spanloom_gateway.core.decide.slices.deadlocks import break_deadlock
from spanloom_gateway.core.decide.slices.jobs import schedule_slices
from spanloom_gateway.core.decide.slices.lifecycle import (
    HostedLifecycle,
    SliceLifecycle,
    empty_ended_slice,
    roll_back_aborted,
)
from spanloom_gateway.core.decide.slices.resizing import grow_slices, repair_slice, shrink_slices
from spanloom_gateway.core.decide.transaction import Transaction
from spanloom_gateway.core.decide.vetting import close_questions
from spanloom_gateway.core.placement.search import Search
from spanloom_gateway.core.state.job import Job, earliest
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import (
    BackOffEnded,
    Decision,
    GangAborted,
    GangCommitted,
    GangReleased,
    GangStopped,
    JobSucceeded,
    ReportsDated,
    VettingEnded,
)
from spanloom_schemas.log.gang import AttemptId

_MAX_ADVANCED = 128  # jobs in one round. The rest stay due, so the next round follows at once.
_MAX_DEFERRAL_S = 1
_REQUEUE = GangAborted | BackOffEnded | VettingEnded
_NO_SCALING = Scaling([], defers_queue=False)
_FREE_NOTHING = frozenset({GangCommitted, ReportsDated})


def run_round(state: RegionState, memory: LeaderMemory, now_s: float, search: Search) -> list[Decision]:
    """Returns the events of one round, and leaves the state as it was."""
    queue_rests = memory.begin_round(state, now_s)
    with Transaction(state, now_s, search) as tx:
        # 1. Commit, abort, stop or release each gang whose edges have answered or whose deadline has passed.
        steps, has_backlog = _advance_gangs(tx, memory)
        judgements = judge_nodes(state, steps, now_s) if steps or state.offenders else []
        if state.contact.unconfirmed:  # after a restore, any job may be running already
            return steps + judgements + _failures(tx, memory)
        # 2. Ask for the circuits and partitions that gangs need.
        steps += plan_fabric(state, memory, now_s)
        # 3. Add and retire services' replicas.
        scaling = reconcile_services(tx, memory) if memory.services_due_s else _NO_SCALING
        # 4. Book new places for the gangs that a fault or an eviction has just stopped.
        _repair_faults(tx, memory, steps)
        is_changing, all_had_turns = has_backlog or scaling.defers_queue, False
        if not (memory.is_winding_down or _defers_queue(tx, memory, steps, is_changing=is_changing)):
            # 5. End deadlocks, clear the calendar's nodes and bad hardware, shrink slices, keep to ceilings.
            if state.jobs.dependants and state.slices.by_tenant and not (steps or tx.events):
                break_deadlock(tx, memory)
            _move_gangs(tx, memory)
            # 6. Start the region's waiting jobs, preempting where the rules allow.
            all_had_turns = not tx.events and _schedule_region(tx, memory, queue_rests=queue_rests)
            # 7. Grow slices and elastic jobs into what is left.
            if all_had_turns and (state.slices.resizing or state.attempts.shrunk):
                grow_slices(tx, memory)
                grow_elastic_jobs(tx)
            # 8. Start the jobs that wait in slices.
            if memory.slices_to_fill:
                schedule_slices(tx, memory)
        memory.wake_s, memory.awaits_saves_from_s = tx.wake_s, tx.awaits_saves_from_s
        events = steps + tx.events + scaling.events + judgements + _failures(tx, memory)
        if state.slices.emptying:
            events += empty_ended_slice(state, now_s)
        if steps and all_had_turns and state.queue and _only_end_jobs(state, events):
            _rest_queue(state, memory, len(events), now_s)
        return events


def _failures(tx: Transaction, memory: LeaderMemory) -> list[Decision]:
    """Fails each job on which a step raised. These events go last, to override the job's others."""
    memory.job_errors = {}
    events: list[Decision] = []
    for job, error in tx.errors.items():
        memory.job_errors[job.id] = error
        events += failure(tx.state, tx.state.jobs[job.id], tx.now_s)
    return events


def _advance_gangs(tx: Transaction, memory: LeaderMemory) -> tuple[list[Decision], bool]:
    """Returns the steps, and whether more jobs are due than one round takes."""
    state, now_s = tx.state, tx.now_s
    due = state.deadlines.due(now_s)
    steps: list[Decision] = []
    for job in due[:_MAX_ADVANCED]:
        with tx.containing(job):
            steps += _lifecycle(job)(state, job, now_s).next_step()
    tx.handled.update(due)
    if state.attempts.claims:
        steps += advance_claims(tx, memory)
    if state.attempts.undated:
        steps.append(ReportsDated(now_s))
    if steps:
        steps += roll_back_aborted(tx, steps)
    if state.vetting.questions:
        steps += close_questions(tx)
    return steps, len(due) > _MAX_ADVANCED


def _move_gangs(tx: Transaction, memory: LeaderMemory) -> None:
    state = tx.state
    if state.calendar:
        keep_calendar(tx, memory, repair_slice)
    leave_bad_hardware(tx, repair_slice)
    if state.slices.resizing:
        shrink_slices(tx)
    if state.services.live:
        shed_replicas_over_ceilings(tx)


def _lifecycle(job: Job) -> type[Lifecycle]:
    if job.dependencies and job.dependencies.awaited:
        return DependantLifecycle
    if job.membership.slice:
        return HostedLifecycle
    if job.membership.replica:
        return ReplicaLifecycle
    return SliceLifecycle if job.spec.kind == "slice" else Lifecycle


def _repair_faults(tx: Transaction, memory: LeaderMemory, steps: list[Decision]) -> None:
    for event in steps:
        attempt = tx.state.attempts[event.attempt] if isinstance(event, GangStopped) else None
        if attempt and (attempt.fault or attempt.eviction):
            with tx.containing(attempt.job), tx.minding_calendar(attempt.job):
                repair_faulted(tx, attempt, repair_slice)
            memory.leaves_to_assess[tx.state.accounts[attempt.job.tenant]] = None


def _defers_queue(tx: Transaction, memory: LeaderMemory, steps: list[Decision], *, is_changing: bool) -> bool:
    """Whether to leave the waiting jobs to the next round. They are never left for more than a second.

    A job that rejoins the queue must do so before anything is placed, or others would take its place.
    And commits and reports free nothing, so they need not wait for a search.
    """
    timers, is_early = memory.timers, is_changing
    if steps and not is_early:
        frees_nothing = _FREE_NOTHING.issuperset(map(type, steps))
        is_early = frees_nothing or any(_requeues_a_job(tx.state, event) for event in steps)
    since_s = tx.now_s if timers.queue_deferred_since_s is None else timers.queue_deferred_since_s
    defers = is_early and tx.now_s < since_s + _MAX_DEFERRAL_S
    timers.queue_deferred_since_s = since_s if defers else None
    return defers


def _requeues_a_job(state: RegionState, event: Decision) -> bool:
    if isinstance(event, GangStopped):
        return state.attempts[event.attempt].all_gone  # its GPUs are free a round before it is released
    if isinstance(event, GangReleased):
        return event.ended_by != "finished" or _is_awaited(state, event.attempt)
    return isinstance(event, _REQUEUE)


def _is_awaited(state: RegionState, attempt: AttemptId) -> bool:
    if not (dependants := state.jobs.dependants):
        return False
    job = state.attempts[attempt].job
    return job.id in dependants or job.array_id in dependants


def _schedule_region(tx: Transaction, memory: LeaderMemory, *, queue_rests: bool) -> bool:
    """Returns whether every waiting job has had its turn."""
    if not tx.state.queue.bucket_of:
        return True
    if queue_rests:
        tx.wake_at(memory.wake_s)
        tx.await_saves(memory.awaits_saves_from_s)
        return True
    if tx.state.calendar:
        schedule_entries(tx, memory)
        tx.count_gangs()
    schedule(tx, policy := RegionPolicy(tx, memory))
    policy.finish()
    return not policy.is_cut_short


def _only_end_jobs(state: RegionState, events: list[Decision]) -> bool:
    """Whether the events only end jobs that have finished, and that hold nothing which a waiting job needs.

    Their GPUs were freed by their edges' reports, so the round's pass over the queue has counted on those.
    """
    for event in events:
        if isinstance(event, GangReleased) and event.ended_by == "finished":
            job = state.attempts[event.attempt].job
            if job.involves_slice or job.demand.workers:
                return False
        elif not isinstance(event, JobSucceeded) or state.jobs[event.job].involves_slice:
            return False
    return not state.jobs.preempted_peers  # which may evict again, once a job has ended


def _rest_queue(state: RegionState, memory: LeaderMemory, events: int, now_s: float) -> None:
    """Spares the round that follows this one's record its pass over the queue."""
    if memory.has_paused_defrag:  # only a pass finds out whether any job waits for the pause to end
        return
    for failed in memory.no_victims.values():
        if failed.version == state.version and now_s < failed.paused_until_s < memory.wake_s:
            memory.wake_s = failed.paused_until_s  # as that pass would find
    until_s = _next_timer_s(state, memory, now_s) or inf
    memory.queue_rest = QueueRest(state.version + events, state.tenancy.changes.version, until_s)


def next_deadline_s(state: RegionState, memory: LeaderMemory, now_s: float) -> float | None:
    """Returns when a round is next worth running, if no event comes before."""
    if state.attempts.undated:
        return 0
    # A job with a deadline gets an event, so it may be overdue. A timer that has passed is simply gone.
    return earliest(_next_timer_s(state, memory, now_s), state.deadlines.next_s())


def _next_timer_s(state: RegionState, memory: LeaderMemory, now_s: float) -> float | None:
    next_s = inf
    for time_s in _timers_s(state, memory, now_s):
        if time_s and now_s < time_s < next_s:
            next_s = time_s
    return next_s if next_s < inf else None


def _timers_s(state: RegionState, memory: LeaderMemory, now_s: float) -> Iterator[float | None]:
    yield memory.wake_s
    if state.offenders:
        yield next_review_s(state)
    for attempt in state.attempts.shrunk:
        yield may_grow_at_s(state, attempt)
    for attempt in state.attempts.throttled:
        yield may_leave_throttled_at_s(state, attempt)
    for question in state.vetting.questions.values():
        yield question.answer_by_s
    yield from memory.services_due_s.values()
    if state.queue.bucket_of:
        yield next_defrag_chance_s(state, memory, now_s)
        if len(state.tenancy.leaves) > 1:
            yield next_min_run_end_s(state, now_s)
