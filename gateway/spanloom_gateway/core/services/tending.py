"""A round's step for services: adds and retires replicas until each has what it should."""

from collections import Counter

from spanloom_gateway.core.job import Job
from spanloom_gateway.core.services.dropping import first_to_drop
from spanloom_gateway.core.services.replicas import (
    has_been_ready,
    has_faltered,
    is_ready,
    recent_failures,
    revision_of,
)
from spanloom_gateway.core.services.timetable import scheduled_at
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.decisions import (
    Decision,
    ReplicaRetired,
    ReplicasAdded,
    RolloutHalted,
    ServiceScheduled,
)
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.services import Halt, Service
from spanloom_schemas.spec.job import Rollout

_MAX_RUNS = 256  # in one replica's record, which a crash loop would otherwise fill without end
_MAX_ADDED = 2048  # in one record, whose applying would otherwise hold the gateway
_MAX_REFUSALS = 5  # by edges, before one is no longer taken for bad luck
_SCALED_DOWN = Reason("scaled_down", "its service needs fewer replicas")
_REPLACED = Reason("replaced", "a replica of another revision takes its place")
_NEVER_READY = Reason("rollout_halted", "its revision did not become ready")
_WORN_OUT = Reason("replaced", f"it has run {_MAX_RUNS} times, and a fresh replica takes its place")


def tend_services(state: RegionState, now_s: float) -> list[Decision]:
    """The events go last in their record: they are right whatever else the round decides of a replica."""
    services, events = state.services, []
    for service_id in [own for own, at_s in services.look_at_s.items() if at_s <= now_s]:
        job = services.live[service_id]
        assert job.as_service is not None
        tending = _Tending(state, job, job.as_service, now_s)
        if steps := tending.steps():
            events += steps
        elif tending.wake_times_s:
            services.look_at_s[service_id] = min(tending.wake_times_s)
        else:
            del services.look_at_s[service_id]
    return events


def retired_by(state: RegionState, steps: list[Decision]) -> set[Job]:
    """The round must neither evict for these, nor count on evicting them."""
    return {state.jobs[step.job] for step in steps if isinstance(step, ReplicaRetired)}


def _trying_since_s(replica: Job) -> float | None:
    """None while it waits for room, which is no fault of its revision's."""
    run = replica.attempt.run if replica.attempt and replica.attempt.is_kept else None
    if run is None and replica.back_off is None:
        return None
    if tries := recent_failures(replica) or ([run] if run else []):
        return tries[-1].start_s
    return replica.submission.at_s if replica.setbacks >= _MAX_REFUSALS else None


def _may_return(replica: Job) -> bool:
    """One that is between two runs is what a halted rollout would fall back on."""
    return bool(replica.runs) and not replica.suspended


class _Tending:
    def __init__(self, state: RegionState, job: Job, service: Service, now_s: float) -> None:
        self.wake_times_s: list[float] = []
        self._state = state
        self._job = job
        self._service = service
        self._now_s = now_s
        self._rollout = service.spec.rollout or Rollout()

    def steps(self) -> list[Decision]:
        job, service = self._job, self._service
        scheduled, changes_s = scheduled_at(service.spec.schedule, self._now_s)
        if scheduled != service.scheduled:
            return [ServiceScheduled(self._now_s, job.id, scheduled)]
        self._has_come(changes_s)
        replicas = sorted(job.replicas, key=lambda each: each.number)
        if worn := [each for each in replicas if len(each.runs) >= _MAX_RUNS and each.attempt is None]:
            return self._retire(worn, _WORN_OUT)
        old = [each for each in replicas if revision_of(each) != service.revision]
        if old and service.halt is None:
            return self._roll(old, [each for each in replicas if revision_of(each) == service.revision])
        return self._resize(
            replicas, service.wanted, service.halt.back_to if service.halt else service.revision
        )

    def _resize(self, replicas: list[Job], count: int, revision: int) -> list[Decision]:
        if len(replicas) < count:
            added = min(count - len(replicas), _MAX_ADDED)
            return [ReplicasAdded(self._now_s, self._job.id, self._service.made, added, revision)]
        return self._retire(first_to_drop(self._state, replicas, len(replicas) - count), _SCALED_DOWN)

    def _roll(self, old: list[Job], new: list[Job]) -> list[Decision]:
        """An old replica goes when a new one has proved itself, or when nothing is lost with it."""
        wanted, rollout = self._service.wanted, self._rollout
        settled = [each for each in new if self._has_settled(each)]
        # One that falters does not condemn a revision that others show to work.
        trusted = set() if all(map(has_faltered, settled)) else set(settled)
        unproven = [each for each in new if each not in trusted]
        if late := [each for each in unproven if self._is_late(each)]:
            return self._halt(old, unproven, late[0])
        if self._state.silent:  # a cluster's return makes its replicas ready, and changes none of them
            self.wake_times_s.append(self._now_s + self._state.config.policy.silent_after_s)
        if idle := [each for each in old if each.attempt is None and (trusted or not _may_return(each))]:
            return self._retire(idle, _REPLACED)
        kept = max(wanted - rollout.unavailable - sum(is_ready(self._state, each) for each in settled), 0)
        if kept < len(old):
            return self._retire(first_to_drop(self._state, old, len(old) - kept), _REPLACED)
        extra = rollout.extra or -(-wanted // 4)
        return self._resize(new, min(wanted, wanted - len(old) + extra), self._service.revision)

    def _halt(self, old: list[Job], unproven: list[Job], late: Job) -> list[Decision]:
        ready = Counter(revision_of(each) for each in old if is_ready(self._state, each))
        back_to = max(map(revision_of, old), key=lambda revision: (ready[revision], revision))
        failures = recent_failures(late)
        cause = late.back_off.reason if late.back_off else failures[0].reason if failures else None
        message = (
            f"revision {self._service.revision} is halted, because {late.spec.name} was not ready within "
            f"{self._rollout.ready_within_s:g} s{f' ({cause.message})' if cause else ''}; "
            f"revision {back_to} serves on"
        )
        halt = RolloutHalted(self._now_s, self._job.id, Halt(Reason("rollout_halted", message), back_to))
        return [halt, *self._retire(unproven, _NEVER_READY)]

    def _has_settled(self, replica: Job) -> bool:
        """A program that starts and then soon fails must not take the place of one that works."""
        return has_been_ready(replica) and self._has_come(replica.runs[-1].start_s + self._rollout.settle_s)

    def _is_late(self, replica: Job) -> bool:
        since_s = None if replica.suspended else _trying_since_s(replica)
        rollout = self._rollout
        return since_s is not None and self._has_come(since_s + rollout.ready_within_s + rollout.settle_s)

    def _has_come(self, time_s: float | None) -> bool:
        """A time that is still ahead brings the service back then."""
        if time_s is not None and time_s > self._now_s:
            self.wake_times_s.append(time_s)
        return time_s is not None and time_s <= self._now_s

    def _retire(self, replicas: list[Job], reason: Reason) -> list[Decision]:
        drain_by_s = self._now_s + self._state.grace_s(self._job)
        return [ReplicaRetired(self._now_s, each.id, reason, drain_by_s) for each in replicas]
