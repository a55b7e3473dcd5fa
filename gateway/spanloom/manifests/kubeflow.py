"""What Kubeflow's kinds have in common: replica specs, a run policy, and their pods' labels and names."""

from collections.abc import Mapping
from typing import Literal

from spanloom.manifests.objects import Json, Model, PositiveSize, Size
from spanloom.manifests.pod_sets import ROLE_INDEX, PodSet, with_identity
from spanloom_schemas.errors import InputError, describe_unknown, key_path


class ReplicaSpec(Model, frozen=True):
    template: Json
    replicas: Size = 1
    restart_policy: Literal["Always", "OnFailure", "Never", "ExitCode"] = "OnFailure"


class RunPolicy(Model, frozen=True):
    backoff_limit: Size | None = None
    active_deadline_seconds: PositiveSize | None = None
    suspend: bool = False


def check_replica_types(specs: Mapping[str, ReplicaSpec], place: str, first: str, other: str) -> None:
    seen = set()
    for key, spec in specs.items():
        role, at = key.lower(), key_path(place, key)
        if role not in (first, other):
            raise InputError(describe_unknown("replica type", key, (first.title(), other.title())), place=at)
        if role in seen:
            raise InputError("the replica type is repeated", place=at)
        if role == first and spec.replicas != 1:
            raise InputError(f"there must be exactly one {first}", place=f"{at}.replicas")
        seen.add(role)


def with_replica_identity(pods: PodSet, job: str, labels: Mapping[str, str]) -> PodSet:
    labels = {"job-name": job, "replica-type": pods.name, "replica-index": ROLE_INDEX, **labels}
    prefixed = {f"training.kubeflow.org/{key}": value for key, value in labels.items()}
    return with_identity(pods, prefixed, {}, hostname=f"{job}-{pods.name}-{ROLE_INDEX}", subdomain=job)
