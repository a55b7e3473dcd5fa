"""Converts Kueue's labels and annotations to the keys of a job."""

import re
from collections.abc import Iterator
from typing import get_args

from spanloom.manifests.kinds import jobset, leader_worker
from spanloom.manifests.objects import Json, Metadata, Note
from spanloom.manifests.pod_sets import PodSet, Workload
from spanloom_edge.backends.kubernetes.discovery.topology import level_of
from spanloom_schemas.errors import InputError, count, join_words, key_path, quote
from spanloom_schemas.spec.region import JobClass

PREFIX = "kueue.x-k8s.io/"

_QUEUE, _CLASS, _TIME_LIMIT = (
    PREFIX + key for key in ("queue-name", "priority-class", "max-exec-time-seconds")
)
_REQUIRED, _GROUP = f"{PREFIX}podset-required-topology", f"{PREFIX}podset-group-name"
_SLICE_LEVEL, _SLICE_SIZE = f"{PREFIX}podset-slice-required-topology", f"{PREFIX}podset-slice-size"
# Placement always takes the narrowest domain that has room, which is all that these ask for.
_PREFERENCES = (f"{PREFIX}podset-preferred-topology", f"{PREFIX}podset-unconstrained-topology")
_READ = {"labels": (_QUEUE, _CLASS, _TIME_LIMIT), "annotations": (_QUEUE,)}
_READ_ON_PODS = {"labels": (), "annotations": (_REQUIRED, _GROUP, _SLICE_LEVEL, _SLICE_SIZE, *_PREFERENCES)}
_BOOKKEEPING = re.compile(r"kubectl\.kubernetes\.io/.*|(batch\.kubernetes\.io/)?(job-name|controller-uid)")
_IMPLIED_LEVELS = {
    "kubernetes.io/hostname": "node",
    "nvidia.com/gpu.clique": "island",
    "accelerator.topograph.run/domain": "island",
    "network.topology.nvidia.com/accelerator": "island",
    "cloud.google.com/gce-topology-host": "node",
    "topology.kubernetes.io/zone": "cluster",
    "topology.kubernetes.io/region": "region",
}


def queue_of(metadata: Metadata) -> str | None:
    return (metadata.annotations | metadata.labels).get(_QUEUE)


def settings_of(metadata: Metadata, workload: Workload, notes: list[Note]) -> Json:
    notes.extend(_unread_metadata(metadata, workload))
    settings = _bounds(workload, notes)
    if (name := metadata.labels.get(_CLASS)) in get_args(JobClass):
        settings["class"] = name
    elif name:
        instead = f"the classes are {join_words(get_args(JobClass), 'and')}; give a --class or a --priority"
        notes.append(Note(f"metadata.labels.{_CLASS}", instead))
    if text := metadata.labels.get(_TIME_LIMIT):
        limit_s = _number(text, f"metadata.labels.{_TIME_LIMIT}")
        settings["time_limit_s"] = min(limit_s, workload.settings.get("time_limit_s") or limit_s)
    return settings


def level_for(label: str) -> str:
    """Returns the topology level of a node label. An unknown label is taken to end in its level's name."""
    return (
        _IMPLIED_LEVELS.get(label) or level_of(label) or re.sub(r".*/(.*topology[-.])?", "", label) or label
    )


def _unread_metadata(metadata: Metadata, workload: Workload) -> Iterator[Note]:
    for kind, texts in (("labels", metadata.labels), ("annotations", metadata.annotations)):
        for key in texts:
            place = key_path(f"metadata.{kind}", key)
            if key in (jobset.EXCLUSIVE, leader_worker.EXCLUSIVE) and workload.group_domain:
                yield Note(place, "other work may share a group's domain")
            elif key not in _READ[kind] and not _BOOKKEEPING.fullmatch(key):
                yield Note(place, "only the pods are made, with their own labels and annotations")
    for pods in workload.pod_sets:
        written = pods.written.metadata
        for kind, texts in (("labels", written.labels), ("annotations", written.annotations)):
            for key in texts:
                if key.startswith(PREFIX) and key not in _READ_ON_PODS[kind]:
                    yield Note(key_path(f"{pods.place}.metadata.{kind}", key), "it is not read here")


def _bounds(workload: Workload, notes: list[Note]) -> Json:
    pod_sets, bounds = workload.pod_sets, {}
    bounded = sorted(
        (pods for pods in pod_sets if _annotation(pods, _REQUIRED)), key=lambda pods: -pods.count
    )
    if bounded:
        bounds["within"] = level = level_for(_annotation(bounded[0], _REQUIRED))
        requirements = {
            (_annotation(pods, _REQUIRED), _annotation(pods, _GROUP) or pods.place) for pods in pod_sets
        }
        if len(requirements) > 1:
            instead = f"one bound holds for all roles together, and it is {level}"
            notes.extend(Note(_place(pods, _REQUIRED), instead) for pods in bounded)
    if not any(pods.group_size for pods in pod_sets) and workload.group_domain:
        return {"within": level_for(workload.group_domain)} | bounds  # the group is the whole gang
    return bounds | _group_bounds(workload, notes)


def _group_bounds(workload: Workload, notes: list[Note]) -> Json:
    """Returns the keys that keep each group of workers in one domain, as a dimension of `parallelism`."""
    # Only workers with GPUs have ranks, so a launcher or a head is in no group.
    pod_sets = [pods for pods in workload.pod_sets if pods.needs.gpus] or workload.pod_sets
    groupings = [_grouping(pods, workload.group_domain) for pods in pod_sets]
    if not any(groupings):
        return {}
    if len(set(groupings)) > 1 or groupings[0] is None or len({pods.needs.gpus for pods in pod_sets}) > 1:
        instead = "groups can be bound only if every role has them, of one size and at one level"
        notes.extend(Note(pods.place, instead) for pods, w in zip(pod_sets, groupings, strict=True) if w)
        return {}
    level, workers = groupings[0]
    ranks = workers * max(1, pod_sets[0].needs.gpus)
    return {"parallelism": {"context": ranks}, "groups_within": {"context": level}}


def _grouping(pods: PodSet, group_domain: str | None) -> tuple[str, int] | None:
    label, text = _annotation(pods, _SLICE_LEVEL) or group_domain, _annotation(pods, _SLICE_SIZE)
    if not label:
        return None
    size = _number(text, _place(pods, _SLICE_SIZE)) if text else pods.group_size
    if size is None:
        raise InputError(f"it also needs {_SLICE_SIZE}", place=_place(pods, _SLICE_LEVEL))
    if pods.count % size:
        raise InputError(
            f"{size} does not divide {count(pods.count, 'pod')} evenly", place=_place(pods, _SLICE_SIZE)
        )
    return level_for(label), size


def _annotation(pods: PodSet, key: str) -> str:
    return pods.written.metadata.annotations.get(key, "")


def _place(pods: PodSet, key: str) -> str:
    return f"{pods.place}.metadata.annotations.{key}"


def _number(text: str, place: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,9}", text):
        raise InputError(f"must be a whole number above zero, not {quote(text)}", place=place)
    return int(text)
