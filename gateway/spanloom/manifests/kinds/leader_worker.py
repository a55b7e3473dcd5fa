"""Reads a LeaderWorkerSet as a service, and gives its pods what its controller would."""

from typing import Literal

from spanloom.manifests.objects import Json, Model, Note, Object, PositiveSize
from spanloom.manifests.pod_sets import (
    FIRST_WORKER,
    JOB_ID,
    WORKER,
    PodSet,
    Workload,
    with_identity,
    with_variables,
)
from spanloom.manifests.serving import RollingUpdate, rollout_of, serving_of
from spanloom_schemas.spec.job import ReplicaCount

EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"

_PREFIX = "leaderworkerset.sigs.k8s.io/"
_ROLLING = "spec.rolloutStrategy.rollingUpdateConfiguration"
_REPLICA = "$(SPANLOOM_REPLICA)"


class _Group(Model, frozen=True):
    worker_template: Json
    leader_template: Json | None = None
    size: PositiveSize = 1


class _Strategy(Model, frozen=True):
    rolling_update_configuration: RollingUpdate | None = None


class _Network(Model, frozen=True):
    subdomain_policy: Literal["Shared", "UniquePerReplica"] = "Shared"


class _Spec(Model, frozen=True):
    leader_worker_template: _Group
    replicas: ReplicaCount = 1
    rollout_strategy: _Strategy = _Strategy()
    network_config: _Network = _Network()


class LeaderWorkerSet(Object, frozen=True):
    spec: _Spec

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        spec = self.spec
        rollout = rollout_of(
            spec.rollout_strategy.rolling_update_configuration, spec.replicas, _ROLLING, notes
        )
        settings = {"kind": "service", "replicas": spec.replicas, "rollout": rollout}
        return Workload(
            [_label_pods(pods, name, spec) for pods in pod_sets],
            None,  # each replica has a leader of its own
            settings | serving_of(pod_sets[0], notes),
            at_once=spec.replicas,
            group_domain=self.metadata.annotations.get(EXCLUSIVE),
        )


def _label_pods(pods: PodSet, name: str, spec: _Spec) -> PodSet:
    leader, size = f"{name}-{_REPLICA}", str(spec.leader_worker_template.size)
    labels = {"name": name, "group-index": _REPLICA, "worker-index": WORKER, "group-key": JOB_ID}
    annotations = {"size": size} | ({} if pods.name == "leader" else {"leader-name": leader})
    pods = with_identity(
        pods,
        {f"{_PREFIX}{key}": value for key, value in labels.items()},
        {f"{_PREFIX}{key}": value for key, value in annotations.items()},
        hostname=leader if pods.name == "leader" else f"{leader}-{WORKER}",
        subdomain=name if spec.network_config.subdomain_policy == "Shared" else leader,
    )
    variables = {"LWS_LEADER_ADDRESS": FIRST_WORKER, "LWS_GROUP_SIZE": size, "LWS_WORKER_INDEX": WORKER}
    return with_variables(pods, variables, override=False)
