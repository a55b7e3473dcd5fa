"""Each cluster's assignments: the parts of gangs that its edge should vet, hold, run or stop."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from spanloom_gateway.core import faults
from spanloom_gateway.core.demand import parallel_sizes
from spanloom_gateway.core.state.job import STALLED, Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.core.state.slices import as_slice
from spanloom_gateway.core.state.vetting import has_program
from spanloom_schemas.log.decisions import VettingBegan
from spanloom_schemas.log.gang import AttemptId, PlacedPart, Placement
from spanloom_schemas.spec.job import ClusterOverride, JobSpec, Readiness
from spanloom_schemas.wire.assignments import Assignments, Gang, Part, Program, Serving, Step
from spanloom_schemas.wire.submissions import workload_key

_MIN_PROGRAMS_KEPT = 64
_FAILURES = ("worker_failed", STALLED)
_TIMED = (Phase.HOLDING, Phase.CHECKPOINTING)
_NO_OVERRIDE = ClusterOverride()
_STEPS = {
    Phase.HOLDING: Step.HOLD,
    Phase.COMMITTED: Step.RUN,
    Phase.CHECKPOINTING: Step.CHECKPOINT,
    Phase.STOPPING: Step.STOP,
    Phase.ABORTED: Step.STOP,
}


class Projection:
    """Remembers what each edge was last told, so that it can be told only what changes."""

    def __init__(self, epoch: int = 0, leader: str = "") -> None:
        self._epoch, self._leader = epoch, leader
        self._spared: dict[str, tuple[AttemptId, ...] | None] = {}  # as each cluster was last told
        self._sent: dict[AttemptId, dict[str, Part]] = {}
        self._asked: dict[str, VettingBegan] = {}  # by job
        self._programs: dict[tuple[str, int, str], Program | None] = {}  # by array or service, and cluster
        self._versions: dict[str, int] = {}
        # Where versions begin. From zero, an idle edge would take a restarted gateway for a rewound log.
        self._first_version = 0
        self._to_gather: list[AttemptId] = []
        self._parts: dict[str, list[Part]] = defaultdict(list)  # gathered and not yet sent, by cluster
        self._gone: dict[str, list[AttemptId]] = defaultdict(list)

    def version(self, cluster: str) -> int:
        return self._versions.get(cluster, self._first_version)

    def gather(self, state: RegionState, now_s: float, count: int | None = None) -> bool:
        """Works ahead on `count` attempts, and returns whether more are left.

        The state must then stay as it is until `changes`.
        """
        left, parts, gone = self._to_gather or list(_take_changed(state)), self._parts, self._gone
        self._to_gather = left[count:] if count else []
        for attempt_id in left[:count]:
            before = self._sent.pop(attempt_id, {})
            attempt = state.attempts.get(attempt_id)
            wanted = self._wanted(state, attempt, before, now_s) if attempt else {}
            if wanted:
                self._sent[attempt_id] = wanted
            for cluster, part in wanted.items():
                if part is not before.get(cluster):
                    parts[cluster].append(part)
            for cluster in before:
                if cluster not in wanted:
                    gone[cluster].append(attempt_id)
        return bool(self._to_gather)

    def changes(self, state: RegionState, version: int, now_s: float) -> dict[str, Assignments]:
        """Returns each cluster's changes since the last call. `version` is the last sequence applied."""
        self.gather(state, now_s)
        parts, gone, self._parts, self._gone = self._parts, self._gone, defaultdict(list), defaultdict(list)
        self._first_version = self._first_version or version
        to_vet = self._new_questions(state) if self._asked or state.vetting.questions else {}
        affected = {*parts, *gone, *to_vet}
        if state.contact.unknown_parts or self._spared:
            told = self._spared
            self._spared = {name: _spared_attempts(state, name) for name in state.contact.unknown_parts}
            affected.update(name for name, spared in self._spared.items() if spared != told.get(name))
        changes = {}
        for cluster in sorted(affected):
            since, self._versions[cluster] = self.version(cluster), version
            changes[cluster] = self._message(
                state, cluster, since, parts[cluster], gone[cluster], to_vet.get(cluster, [])
            )
        return changes

    def whole(self, state: RegionState, cluster: str, now_s: float) -> Assignments:
        """Returns all of a cluster's assignments. Call `changes` first, or their version is stale."""
        parts = [
            replace(sent[cluster], seconds_left=_seconds_left(state.attempts[attempt_id], now_s))
            for attempt_id, sent in self._sent.items()
            if cluster in sent
        ]
        to_vet = [
            part
            for question in state.vetting.questions.values()
            if cluster in question.awaited
            for part in self._to_vet(state, question.began, cluster)
        ]
        return self._message(state, cluster, None, parts, [], to_vet)

    def _new_questions(self, state: RegionState) -> dict[str, list[Part]]:
        before, self._asked = self._asked, {}
        to_vet = defaultdict[str, list[Part]](list)
        for question in state.vetting.questions.values():
            began = self._asked[question.began.job] = question.began
            for cluster in question.awaited if began is not before.get(began.job) else ():
                to_vet[cluster] += self._to_vet(state, began, cluster)
        return to_vet

    def _to_vet(self, state: RegionState, began: VettingBegan, cluster: str) -> list[Part]:
        """Returns the part that the cluster would be asked to hold, or none after a fault."""
        job, placement = state.jobs[began.job], began.placement
        gpus = placement.gpus
        placed = next(part for part in placement.parts if part.cluster == cluster)
        try:
            return [
                Part(state.next_attempt_id(job), Step.HOLD, self._gang(state, job, placement, gpus, placed))
            ]
        except Exception as error:
            faults.report(job.id, error)
            return []

    def _wanted(
        self, state: RegionState, attempt: Attempt, before: dict[str, Part], now_s: float
    ) -> dict[str, Part]:
        """Returns the attempt's parts. After a fault it starts nothing, but its edges can still stop it."""
        gang_of = partial(self._gang, state, attempt.job, attempt.placement, attempt.gpus)
        try:
            return _parts(attempt, before, now_s, state.grace_s(attempt.job), gang_of)
        except Exception as error:
            faults.report(attempt.job.id, error)
        if attempt.is_active:
            return before
        return {
            placed.cluster: Part(
                attempt.id,
                _STEPS[attempt.phase],
                before[placed.cluster].gang if placed.cluster in before else _bare_gang(attempt, placed),
                _seconds_left(attempt, now_s),
                polls=attempt.polls,
            )
            for placed in attempt.placement.parts
            if placed.cluster not in attempt.gone
        }

    def _gang(
        self, state: RegionState, job: Job, placement: Placement, gpus: int, placed: PlacedPart
    ) -> Gang:
        return _gang(state, job, placement, gpus, placed, self._program(job, placed.cluster))

    def _program(self, job: Job, cluster: str) -> Program | None:
        """Returns one object for an array's copies, or a revision's replicas, so that it is sent once."""
        if replica := job.membership.replica:
            key = replica.service, replica.revision, cluster
        elif array := job.membership.array:
            key = array.id, 0, cluster
        else:
            return _program(job.spec, cluster)
        if key not in self._programs:
            if len(self._programs) > max(2 * len(self._sent), _MIN_PROGRAMS_KEPT):
                self._programs.clear()
            self._programs[key] = _program(job.spec, cluster)
        return self._programs[key]

    def _message(
        self,
        state: RegionState,
        cluster: str,
        since: int | None,
        parts: list[Part],
        gone: list[AttemptId],
        to_vet: list[Part],
    ) -> Assignments:
        spared = _spared_attempts(state, cluster)
        return Assignments(
            state.log.id,
            state.log.incarnation,
            self.version(cluster),
            since,
            parts,
            gone,
            epoch=self._epoch,
            leader=self._leader,
            unconfirmed=spared is None,
            unknown=spared or (),
            to_vet=to_vet,
        )


def _take_changed(state: RegionState) -> dict[AttemptId, None]:
    """Returns the attempts that have changed, with the spanning slices that list their addresses."""
    changed, state.attempts.changed = state.attempts.changed, {}
    if not state.slices.by_tenant:
        return changed
    jobs = (state.jobs.get(attempt.job) for attempt in changed)
    for host in dict.fromkeys(job.membership.slice for job in jobs if job and job.membership.slice):
        for attempt in (host.attempt, host.successor):
            if attempt is not None and len(attempt.placement.parts) > 1:
                changed[attempt.id] = None
    return changed


def _spared_attempts(state: RegionState, cluster: str) -> tuple[AttemptId, ...] | None:
    """Returns what may run on in a cluster although the log has lost it, or None if it has yet to say."""
    unknown = state.unknown_attempts(cluster)
    return unknown and tuple(attempt for attempt in unknown if _is_spared(state, attempt.job))


def _is_spared(state: RegionState, job_id: str) -> bool:
    """A cancelled job is not spared, nor is a replica: it would never end, and its service makes another."""
    job, service = state.jobs.get(job_id), state.jobs.get(job_id.rpartition("-")[0])
    return not ((job and job.outcome == "cancelled") or (service and as_service(service)))


def _parts(
    attempt: Attempt,
    before: dict[str, Part],
    now_s: float,
    grace_s: float,
    gang_of: Callable[[PlacedPart], Gang],
) -> dict[str, Part]:
    """Returns the parts that edges should know of. One that has not changed is the same object as before."""
    if attempt.phase.is_claimed:
        return {}
    parts, involves_slice = {}, attempt.job.involves_slice
    step, polls, needs_proof = _STEPS[attempt.phase], attempt.polls, attempt.needs_proof
    rendezvous, seeks_fault = (attempt.rendezvous, _seeks_fault(attempt)) if attempt.run else (None, False)
    for placed in attempt.placement.parts:
        if (cluster := placed.cluster) in attempt.gone:
            continue
        sent, peers = before.get(cluster), _peer_addresses(attempt, cluster) if involves_slice else ()
        if sent is None:
            gang = gang_of(placed)
        else:
            gang = sent.gang if sent.gang.grace_s == grace_s else replace(sent.gang, grace_s=grace_s)
            told = (sent.step, sent.polls, sent.rendezvous, sent.seeks_fault, sent.needs_proof, sent.peers)
            if gang is sent.gang and told == (step, polls, rendezvous, seeks_fault, needs_proof, peers):
                parts[cluster] = sent
                continue
        parts[cluster] = Part(
            attempt.id,
            step,
            gang,
            _seconds_left(attempt, now_s),
            rendezvous,
            polls,
            attempt.held.get(cluster, "") if attempt.run else "",
            peers=peers,
            seeks_fault=seeks_fault,
            needs_proof=needs_proof,
        )
    return parts


def _seeks_fault(attempt: Attempt) -> bool:
    """Returns whether the run was stopped for a failure that may yet be laid on the hardware."""
    reason = attempt.run.reason if attempt.run else None
    return bool(reason and reason.code in _FAILURES and not (attempt.fault or attempt.job.outcome))


def _seconds_left(attempt: Attempt, now_s: float) -> float | None:
    deadline_s = attempt.deadline_s if attempt.phase in _TIMED else None
    return None if deadline_s is None else max(deadline_s - now_s, 0)


def _peer_addresses(attempt: Attempt, cluster: str) -> tuple[str, ...]:
    """Returns the addresses that a spanning slice's jobs have in other clusters, for its network policy.

    Each job in the slice also carries its own, since a slice has no parts between its runs.
    """
    if len(attempt.placement.parts) == 1:
        return ()
    slice_ = as_slice(attempt.job)
    members = slice_.attempts if slice_ else [attempt] if attempt.job.membership.slice else []
    return tuple(
        sorted(
            address
            for member in members
            for where, addresses in member.addresses.items()
            if where != cluster and where not in member.gone
            for address in addresses
        )
    )


def _bare_gang(attempt: Attempt, placed: PlacedPart) -> Gang:
    """Returns only what an edge needs to stop a part."""
    job, is_slice = attempt.job, attempt.job.spec.kind == "slice"
    host = job if is_slice else job.membership.slice
    workers, devices = len(placed.workers), attempt.placement.devices
    return Gang(
        job.spec.name,
        job.tenant,
        workers,
        {},
        placed,
        devices,
        slice=host.id if host else None,
        is_slice=is_slice,
        workload=workload_key(job.submission.actor, job.submission.request_key),
    )


def _gang(
    state: RegionState, job: Job, placement: Placement, gpus: int, placed: PlacedPart, program: Program | None
) -> Gang:
    host, array, is_slice = job.membership.slice, job.membership.array, job.spec.kind == "slice"
    return Gang(
        name=job.spec.name,
        tenant=job.tenant,
        workers=sum([len(part.workers) for part in placement.parts]),
        sizes=dict(parallel_sizes(job.spec, gpus)),
        placed=placed,
        devices=placement.devices,
        per_worker=job.spec.per_worker,
        worker_sets=job.spec.worker_sets,
        program=program,
        interactive=job.spec.interactive,
        resume_from=job.resume_from,
        lost_after_s=job.spec.lost_after_s,
        grace_s=state.grace_s(job),
        start_timeout_s=job.spec.start_within_s,
        progress_timeout_s=job.spec.progress_timeout_s,
        stalled_after_s=state.config.policy.stalled_after_s,
        mounts=_mounts(state, job.spec, placed.cluster) if job.spec.storage else {},
        slice=job.id if is_slice else host.id if host else None,
        is_slice=is_slice,
        array=(job.membership.array_index, array.spec.array or 0) if array else None,
        serving=_serving(job),
        workload=workload_key(job.submission.actor, job.submission.request_key),
        partition_key=state.fabric.key_of(host.id) if host else None,
    )


def _mounts(state: RegionState, spec: JobSpec, cluster: str) -> dict[str, str]:
    return {
        spec.storage[volume.name]: volume.claims[cluster]
        for volume in state.config.storage
        if volume.name in spec.storage and cluster in volume.claims
    }


def _serving(job: Job) -> Serving | None:
    if (replica := job.membership.replica) is None:
        return None
    ports, check = job.spec.ports, job.spec.readiness or Readiness()
    readiness = replace(check, port=check.port or next(iter(ports))) if ports else None
    return Serving(replica.service, replica.service_name, replica.revision, ports, readiness, replica.index)


def _program(spec: JobSpec, cluster: str) -> Program | None:
    if not has_program(spec, cluster):
        return None
    override = spec.per_cluster.get(cluster) or _NO_OVERRIDE
    image, template = override.image or spec.image, override.template or spec.template
    return Program(image, spec.command, spec.env | override.env, template, spec.roles)
