"""Starts the jobs that wait in slices: by class, priority and age, and past a blocked job only on loan."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.fairness.queue import Line
from spanloom_gateway.core.job import Attempt, Job
from spanloom_gateway.core.placement.search import Choice, Search, has_room
from spanloom_gateway.core.slices.book import Slice
from spanloom_gateway.core.slices.fitting import demands_in
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.trial import Trial
from spanloom_schemas.log.decisions import Decision, GangAborted, GangPlaced, GangStopped
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.reasons import Reason

_MAX_JOBS_PER_ROUND = 64


def turn_of(job: Job) -> tuple[int, int, int]:
    """Lower goes first."""
    return (-job.class_rank, -job.priority, job.number)


def fill_slices(state: RegionState, now_s: float, search: Search, busy: set[Job]) -> list[Decision]:
    slices, events = state.slices, []
    if slices.health_changes != state.federation.health_changes:
        slices.health_changes = state.federation.health_changes
        for own in slices.all():
            slices.stir(own)
    for own in [own for own in slices.stirred if own.job not in busy]:
        with Trial() as trial:
            steps = _Filling(state, own, now_s, search, trial, busy).run() if own.is_open else []
        if not steps:  # otherwise it is visited again, since the record may have no room for them
            del slices.stirred[own]
        events += steps
        if len(events) >= _MAX_JOBS_PER_ROUND:
            break
    return events


def ways_to_start(own: Slice, job: Job, search: Search) -> Iterator[Choice]:
    found = (search(own.pool.live, demand) for demand in demands_in(own, job.demand, job.sizes))
    return (each for each in found if isinstance(each, Choice))


def who_makes_way(own: Slice, job: Job, demand: Demand, busy: set[Job]) -> list[Attempt] | None:
    """The fewest of the jobs behind this one whose leaving makes room for it. None if all would not do."""
    live, turn = own.pool.live, turn_of(job)
    behind = [
        gang
        for gang in own.attempts
        if turn_of(gang.job) > turn
        and gang.job.spec.preemptible
        and not (gang.is_leaving or gang.job in busy)
        and live.silent.isdisjoint(gang.footprint.nodes)
    ]
    going = [*behind, *(gang for gang in own.attempts if gang.is_leaving)]
    if own.ground is None or own.ground.gpus - own.busy_gpus + sum(gang.gpus for gang in going) < demand.gpus:
        return None
    with Trial() as trial:
        for gang in going:
            trial.release(gang.footprint)
        if not has_room(live, demand):
            return None
        needed = []
        for gang in sorted(behind, key=lambda gang: turn_of(gang.job)):
            trial.take(gang.footprint)
            if not has_room(live, demand):
                trial.release(gang.footprint)
                needed.append(gang)
        return needed


class _Filling:
    def __init__(
        self, state: RegionState, own: Slice, now_s: float, search: Search, trial: Trial, busy: set[Job]
    ) -> None:
        self._state = state
        self._own = own
        self._now_s = now_s
        self._search = search
        self._trial = trial
        self._busy = busy
        self._events: list[Decision] = []

    def run(self) -> list[Decision]:
        lines = [line for own in self._own.queue.by_leaf.values() for line in own]
        turns: list[tuple[tuple[int, int, int], int, Line]] = [
            (turn_of(line.jobs[0]), 0, line) for line in lines
        ]
        heapify(turns)
        is_blocked = False
        while turns and len(self._events) < _MAX_JOBS_PER_ROUND:
            _, at, line = heappop(turns)
            job = line.jobs[at]
            if is_blocked and not line.preemptible:
                continue
            if choice := next(ways_to_start(self._own, job, self._search), None):
                self._place(job, choice)
                if line.jobs[at + 1 : at + 2]:
                    heappush(turns, (turn_of(line.jobs[at + 1]), at + 1, line))
            elif not is_blocked and (demands := demands_in(self._own, job.demand, job.sizes)):
                is_blocked = True
                if self._clears_its_way(job, demands[-1]):
                    break  # the room that is being made is its own
        return self._events

    def _place(self, job: Job, choice: Choice) -> None:
        state, placement = self._state, choice.as_placement()
        attempt = AttemptId(job.id, state.incarnation, job.attempts + 1)
        hold_by_s = self._now_s + state.config.policy.hold_timeout_s
        self._events.append(GangPlaced(self._now_s, attempt, placement, hold_by_s))
        self._trial.take(self._own.pool.footprint_of(placement, job.demand.host))

    def _clears_its_way(self, job: Job, demand: Demand) -> bool:
        victims = who_makes_way(self._own, job, demand, self._busy)
        reason = Reason("preempted", f"stopped to make room for {job.spec.name}, which is ahead in the slice")
        for gang in victims or ():
            save_by_s = self._now_s + self._state.grace_s(gang.job)
            self._events.append(
                GangStopped(self._now_s, gang.id, "preempted", reason, save_by_s, job.id)
                if gang.run
                else GangAborted(self._now_s, gang.id, reason, job.id)
            )
        return victims is not None
