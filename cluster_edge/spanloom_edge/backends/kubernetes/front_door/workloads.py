"""Groups a namespace's pods into workloads, each of which is one gang and one job."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property

from msgspec import Struct

from spanloom_edge.backends.kubernetes.front_door.objects import KEY, SUSPENDED, Watched, WatchedPod
from spanloom_edge.backends.kubernetes.front_door.plans import Plan
from spanloom_edge.backends.kubernetes.pods import usage
from spanloom_schemas.errors import count
from spanloom_schemas.log.observations import PartOutcome
from spanloom_schemas.spec.workload_kinds import WorkloadKind, api_group
from spanloom_schemas.spec.workload_pods import PodResources, rank_of
from spanloom_schemas.wire.submissions import WORKLOAD_KEY

Planner = Callable[[Watched, Watched], Plan | str]


class Workload(Struct, frozen=True, dict=True):
    top: Watched  # its highest known owner, or else its first pod
    source: Watched  # the highest that has pod sets
    pods: list[WatchedPod]  # those that wait, and then the others, oldest first
    plan: Plan | str  # or why it has none

    @property
    def owner(self) -> Watched | None:
        """The object whose `suspend` stops it, if there is one."""
        return self.top if self.top.kind.suspend else None

    @property
    def subject(self) -> Watched:
        """The object that gets its events. A service has many gangs, so each one's go to a pod."""
        return self.pods[0] if self.source.kind.gangs else self.top

    @cached_property
    def key(self) -> str | None:
        """An owner carries its job's key. Otherwise the job lasts as long as the pods that began it."""
        if self.owner:
            key = self.owner.annotations.get(KEY, "")
            return key if key.startswith(key_prefix(self.owner)) else None  # or it came with a copy
        running = (pod.seat.key for pod in self.pods if pod.seat and pod.is_live)
        waiting = (key_prefix(pod) + self.digest for pod in self.pods if pod.waits)
        ended = (pod.seat.key for pod in reversed(self.pods) if pod.seat)
        return next(running, None) or next(waiting, None) or next(ended, None)

    @property
    def digest(self) -> str:
        return self.plan.digest if isinstance(self.plan, Plan) else ""

    @property
    def is_suspended_by_others(self) -> bool:
        return self.top.is_suspended and SUSPENDED not in self.top.annotations

    @property
    def wants_to_run(self) -> bool:
        if self.owner is None:
            return any(pod.is_live for pod in self.pods)
        return not (self.owner.is_deleted or self.is_suspended_by_others or self.outcome)

    @property
    def outcome(self) -> PartOutcome | None:
        """How it has ended. That is for its operator to say, which may retry a pod that has failed."""
        if self.owner is None:
            if not self.pods or not all(pod.pod.has_ended and not pod.is_deleted for pod in self.pods):
                return None
            wanted = self.plan.size if isinstance(self.plan, Plan) else len(self.pods)
            return "finished" if sum(pod.has_succeeded for pod in self.pods) >= wanted else "failed"
        ray_status = self.owner.at("status.jobDeploymentStatus")
        if self.owner.has_condition("Failed") or ray_status == "Failed":
            return "failed"
        has_finished = self.owner.has_condition("Complete", "Completed", "Succeeded")
        return "finished" if has_finished or ray_status == "Complete" else None

    @cached_property
    def problem(self) -> str | None:
        """Why it cannot be honoured, if so."""
        if isinstance(self.plan, str):
            return self.plan
        for pod in self.pods:
            if pod.waits and not self.fits(pod):
                return (
                    f"pod {pod.name} asks for {count(gpus_of(pod), 'GPU')}, "
                    "unlike its workload's pod template"
                )
            if pod.is_live and not (pod.is_gated or pod.seat) and self.place_of(pod)[0]:
                return (
                    f"pod {pod.name} has no scheduling gate, so the pods cannot start together; "
                    "add spanloom.io/admission to its template's `schedulingGates`"
                )
        return None

    def missing_pods(self) -> str | None:
        """Returns what is still awaited before any pod may be released, if anything."""
        assert isinstance(self.plan, Plan)
        if self.plan.in_stages:
            return None
        booked = [pod for pod in self.pods if self.place_of(pod)[0]]
        counted = self.source.at("status.succeeded")  # which outlasts the pods
        done = max(sum(pod.has_succeeded for pod in booked), counted if isinstance(counted, int) else 0)
        ready = sum(map(is_releasable, booked))
        if ready and ready + done >= self.plan.size:
            return None
        return (
            f"only {ready} of its {count(max(self.plan.size - done, 1), 'pod')} can start: "
            "the rest are missing, or have another scheduling gate"
        )

    def fits(self, pod: WatchedPod) -> bool:
        assert isinstance(self.plan, Plan)
        return gpus_of(pod) == self.plan.gpus.get(self._pod_set_of(pod)[0], 0)

    def place_of(self, pod: WatchedPod) -> tuple[range, int | None]:
        """Returns the booked workers of the pod's set, and the one that its rank names."""
        assert isinstance(self.plan, Plan)
        name, index = self._pod_set_of(pod)
        workers = self.plan.workers.get(name, range(0))
        return workers, workers[index] if workers and index is not None else None

    def _pod_set_of(self, pod: WatchedPod) -> tuple[str, int | None]:
        assert isinstance(self.plan, Plan)
        kind, pod_sets = self.source.kind, self.plan.pod_sets
        if (rank := rank_of(kind, pod_sets, pod.labels)) is not None:
            for pods in pod_sets:
                if rank < pods.count:
                    return pods.name, rank
                rank -= pods.count
        return pod.labels.get(kind.role_label, "") if kind.role_label else pod_sets[-1].name, None


def key_prefix(watched: Watched) -> str:
    return f"{WORKLOAD_KEY}{watched.uid}/"


def gpus_of(pod: WatchedPod) -> int:
    return PodResources.of(usage.requested(pod.pod.spec)).gpus


def is_releasable(pod: WatchedPod) -> bool:
    return pod.waits and len(pod.pod.spec.scheduling_gates) == 1


def workloads_of(
    pods: Iterable[WatchedPod], owners: Mapping[str, Watched], kinds: Collection[WorkloadKind], plan: Planner
) -> Iterator[Workload]:
    """Yields the workloads that have a gated or a released pod, or a job. `owners` is by UID."""
    watched = {(kind.api_group, kind.kind) for kind in kinds}
    services = {(each.kind.kind, each.name): each for each in owners.values() if each.kind.gangs}
    chains = {uid: _chain(owner, owners, watched) for uid, owner in owners.items()}
    members = defaultdict[tuple[str, ...], list[WatchedPod]](list)
    described: dict[tuple[str, ...], tuple[Watched, Watched]] = {}  # the top and the source
    for chain in filter(None, chains.values()):
        source = next((each for each in reversed(chain) if each.kind.pod_sets), None)
        if source and not source.kind.gangs:
            described[chain[-1].uid,] = chain[-1], source
    for pod in sorted(pods, key=lambda pod: (not pod.waits, pod.is_deleted, pod.age)):
        if (upwards := _chain(pod, owners, watched)) is None:
            continue  # its owner is gone, or has yet to be seen
        gang: tuple[str, ...] = (upwards[-1].uid,)
        if gang not in described:
            kind = next((kind for kind in kinds if kind.gangs and _gang_of(pod, kind)), pod.kind)
            gang = _gang_of(pod, kind) or (pod.uid,)
            if kind.gangs and gang[:2] not in services:
                continue
            described.setdefault(gang, (services[gang[0], gang[1]],) * 2 if kind.gangs else (pod, pod))
        members[gang].append(pod)
    for gang, (top, source) in described.items():
        if (
            KEY in top.annotations
            or SUSPENDED in top.annotations
            or any(p.is_gated or p.seat for p in members[gang])
        ):
            yield Workload(top, source, members[gang], plan(top, source))


def _gang_of(pod: WatchedPod, kind: WorkloadKind) -> tuple[str, ...] | None:
    """Returns the gang that the pod's labels name. A service's first label is its own name."""
    values = [pod.labels.get(label, "") for label in kind.gang_labels]
    return (kind.kind, *values) if values and all(values) else None


def _chain(
    first: Watched, owners: Mapping[str, Watched], watched: Collection[tuple[str, str]]
) -> list[Watched] | None:
    """Returns the object and its controllers of known kinds, upwards. None if one of those is missing."""
    chain = [first]
    while (ref := chain[-1].controller) and (api_group(ref["apiVersion"]), ref["kind"]) in watched:
        owner = owners.get(ref["uid"])
        if owner is None or any(owner is each for each in chain):
            return None
        chain.append(owner)
    return chain
