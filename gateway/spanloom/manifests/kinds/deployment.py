"""Reads a Deployment as a service, with a replica for each pod."""

from spanloom.manifests.objects import Json, Model, Note, Object, Size
from spanloom.manifests.pod_sets import PodSet, Workload
from spanloom.manifests.serving import RollingUpdate, rollout_of, serving_of
from spanloom_schemas.spec.job import ReplicaCount


class _RollingUpdate(RollingUpdate, frozen=True):
    max_unavailable: Size | str = "25%"
    max_surge: Size | str = "25%"


class _Strategy(Model, frozen=True):
    rolling_update: _RollingUpdate | None = None


class _Spec(Model, frozen=True):
    template: Json
    replicas: ReplicaCount = 1
    strategy: _Strategy = _Strategy()


class Deployment(Object, frozen=True):
    spec: _Spec

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        spec = self.spec
        rollout = rollout_of(
            spec.strategy.rolling_update, spec.replicas, "spec.strategy.rollingUpdate", notes
        )
        settings = {"kind": "service", "replicas": spec.replicas, "rollout": rollout}
        return Workload(pod_sets, None, settings | serving_of(pod_sets[0], notes), at_once=spec.replicas)
