"""Reads plain pods. Those that Kueue's label puts in one group are a gang, and any other runs alone."""

import re

from msgspec.structs import replace

from spanloom.manifests.objects import Json, Metadata, Object
from spanloom.manifests.pod_sets import PodSet, Workload
from spanloom_schemas.errors import InputError, count
from spanloom_schemas.spec.workload_kinds import POD_GROUP_INDEX, POD_GROUP_NAME, POD_GROUP_SIZE, WorkloadKind
from spanloom_schemas.spec.workload_pods import PodSetSpec, pod_sets_of

_JOB_KEYS = tuple(
    f"kueue.x-k8s.io/{key}" for key in ("queue-name", "priority-class", "max-exec-time-seconds")
)


def member(row: WorkloadKind, head: Object, tree: Json, members: int) -> PodSetSpec:
    """Returns one of a group's pods as a pod set. A lone pod with a `generateName` stands for all of them."""
    size = sum(pods.count for pods in pod_sets_of(row, tree))
    is_pattern = size > 0 and members == 1 and not head.metadata.name
    if POD_GROUP_SIZE in head.metadata.annotations and size != members and not is_pattern:
        cause = (
            f"the group has {count(size, 'pod')}, "
            f"but the file holds {members}; put the whole group in one file"
        )
        raise InputError(cause, place=f"metadata.annotations.{POD_GROUP_SIZE}")
    labels, annotations = (
        {key: text for key, text in texts.items() if key not in (*_JOB_KEYS, POD_GROUP_NAME, POD_GROUP_SIZE)}
        for texts in (head.metadata.labels, head.metadata.annotations)
    )
    template = {"metadata": {"labels": labels, "annotations": annotations}, "spec": tree.get("spec", {})}
    return PodSetSpec(head.kind, size if is_pattern else 1, None, 0, "", template)


def as_owner(head: Object) -> Object:
    """Returns the pod with only the labels that speak of the whole job."""
    labels = {key: text for key, text in head.metadata.labels.items() if key in _JOB_KEYS}
    return replace(head, metadata=Metadata(labels=labels))


def workload(pods: list[PodSet]) -> Workload:
    """Orders the pods by their index labels, and makes one role of each run of equal pods."""
    roles: list[PodSet] = []
    ranked = sorted(pods, key=lambda pod: pod.written.metadata.labels.get(POD_GROUP_INDEX, "").zfill(10))
    for pod in map(_without_index, ranked):
        if roles and roles[-1].template == pod.template:
            roles[-1] = replace(roles[-1], count=roles[-1].count + pod.count)
        else:
            name = re.sub(r"[^A-Za-z0-9]+", "-", pod.name).strip("-")[:50] or "pod"
            roles.append(replace(pod, name=f"{name}-{len(roles)}" if len(pods) > 1 else name))
    limits_s = [pod.written.spec.active_deadline_seconds for pod in pods]
    return Workload(roles, None, {"time_limit_s": min(filter(None, limits_s), default=None)})


def _without_index(pod: PodSet) -> PodSet:
    metadata = replace(pod.written.metadata, labels=pod.written.metadata.labels.copy())
    metadata.labels.pop(POD_GROUP_INDEX, None)
    template = pod.template | {"metadata": pod.template["metadata"] | {"labels": metadata.labels}}
    return replace(pod, written=replace(pod.written, metadata=metadata), template=template)
