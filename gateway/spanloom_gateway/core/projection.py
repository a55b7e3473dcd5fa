"""Each cluster's assignments: the desired state that follows from the applied log."""

from collections import defaultdict

from spanloom_gateway.core.demand import parallel_sizes
from spanloom_gateway.core.evolve.restores import spared_attempts
from spanloom_gateway.core.job import Attempt, Phase
from spanloom_gateway.core.services.replicas import serving_of
from spanloom_gateway.core.slices.addresses import addresses_outside, pass_changes_on_to_slices
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.gang import AttemptId, PlacedPart
from spanloom_schemas.spec.job import ClusterOverride, JobSpec
from spanloom_schemas.wire.assignments import Assignments, Gang, Part, Program, Step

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
        self._told: dict[AttemptId, dict[str, Part]] = {}
        self._versions: dict[str, int] = {}
        # Where versions begin. From zero, an idle edge would take a restarted gateway for a rewound log.
        self._first_version = 0

    def version(self, cluster: str) -> int:
        return self._versions.get(cluster, self._first_version)

    def changes(self, state: RegionState, version: int, now_s: float) -> dict[str, Assignments]:
        """What has changed since the last call, by cluster. `version` is the last log sequence applied."""
        pass_changes_on_to_slices(state)
        parts: dict[str, list[Part]] = defaultdict(list)
        gone: dict[str, list[AttemptId]] = defaultdict(list)
        for attempt_id in state.changed:
            before = self._told.pop(attempt_id, {})
            attempt = state.attempts.get(attempt_id)
            wanted = _parts(state, attempt, before, now_s) if attempt else {}
            if wanted:
                self._told[attempt_id] = wanted
            for cluster, part in wanted.items():
                if part is not before.get(cluster):
                    parts[cluster].append(part)
            for cluster in before.keys() - wanted.keys():
                gone[cluster].append(attempt_id)
        state.changed.clear()
        self._first_version = self._first_version or version
        spared = {cluster: spared_attempts(state, cluster) for cluster in state.unknown_parts}
        renewed = {cluster for cluster in spared if spared[cluster] != self._spared.get(cluster)}
        self._spared = spared
        changes = {}
        for cluster in sorted(parts.keys() | gone.keys() | renewed):
            since, self._versions[cluster] = self.version(cluster), version
            changes[cluster] = self._message(state, cluster, since, parts[cluster], gone[cluster])
        return changes

    def whole(self, state: RegionState, cluster: str, now_s: float) -> Assignments:
        """Call `changes` first, or this would be newer than its version says."""
        parts = [
            _part(state.attempts[attempt_id], told[cluster].gang, now_s)
            for attempt_id, told in self._told.items()
            if cluster in told
        ]
        return self._message(state, cluster, None, parts, [])

    def _message(
        self, state: RegionState, cluster: str, since: int | None, parts: list[Part], gone: list[AttemptId]
    ) -> Assignments:
        spared = spared_attempts(state, cluster)
        return Assignments(
            state.log_id,
            state.incarnation,
            self.version(cluster),
            since,
            parts,
            gone,
            epoch=self._epoch,
            leader=self._leader,
            unconfirmed=spared is None,
            unknown=spared or (),
        )


def _parts(state: RegionState, attempt: Attempt, before: dict[str, Part], now_s: float) -> dict[str, Part]:
    """The parts that edges should know of. One that has not changed is the same object as before."""
    if attempt.phase is Phase.CLAIMED:
        return {}
    parts = {}
    news = (_STEPS[attempt.phase], attempt.polls, attempt.rendezvous if attempt.run else None)
    for placed in attempt.placement.parts:
        if placed.cluster not in attempt.gone:
            told, peers = before.get(placed.cluster), addresses_outside(attempt, placed.cluster)
            if told is None or (told.step, told.polls, told.rendezvous) != news or told.peers != peers:
                told = _part(attempt, told.gang if told else _gang(state, attempt, placed), now_s)
            parts[placed.cluster] = told
    return parts


def _part(attempt: Attempt, gang: Gang, now_s: float) -> Part:
    step = _STEPS[attempt.phase]
    deadline_s = attempt.deadline_s if step in (Step.HOLD, Step.CHECKPOINT) else None
    seconds_left = None if deadline_s is None else max(deadline_s - now_s, 0)
    rendezvous, hold = (
        (attempt.rendezvous, attempt.held.get(gang.placed.cluster, "")) if attempt.run else (None, "")
    )
    peers = addresses_outside(attempt, gang.placed.cluster)
    return Part(attempt.id, step, gang, seconds_left, rendezvous, attempt.polls, hold, peers=peers)


def _gang(state: RegionState, attempt: Attempt, placed: PlacedPart) -> Gang:
    job, placement = attempt.job, attempt.placement
    workers = sum(len(part.workers) for part in placement.parts)
    own_slice = job.as_slice or job.in_slice
    return Gang(
        name=job.spec.name,
        tenant=job.tenant,
        workers=workers,
        sizes=dict(parallel_sizes(job.spec, attempt.gpus)),
        placed=placed,
        devices=placement.devices,
        per_worker=job.spec.per_worker,
        program=_program(job.spec, placed.cluster),
        resume_from=job.resume_from,
        lost_after_s=job.spec.lost_after_s,
        grace_s=state.grace_s(job),
        mounts={
            job.spec.storage[volume.name]: volume.claims[placed.cluster]
            for volume in state.config.storage
            if volume.name in job.spec.storage and placed.cluster in volume.claims
        },
        slice=own_slice.job.id if own_slice else None,
        is_slice=job.as_slice is not None,
        array=(job.in_array[1], job.in_array[0].job.spec.array or 0) if job.in_array else None,
        serving=serving_of(job),
        partition_key=state.fabric.key_of(job.in_slice.job.id) if job.in_slice else None,
    )


def _program(spec: JobSpec, cluster: str) -> Program | None:
    override = spec.per_cluster.get(cluster) or ClusterOverride()
    image, template = override.image or spec.image, override.template or spec.template
    if not (image or spec.command or template or spec.roles):
        return None
    return Program(image, spec.command, spec.env | override.env, template, spec.roles)
