"""Finds the pod sets of a Kubernetes object, and a pod's rank among them, by the table of kinds."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from spanloom_schemas.errors import InputError, key_path, quote
from spanloom_schemas.spec.hardware import Vendor
from spanloom_schemas.spec.job import PerWorker
from spanloom_schemas.spec.pod_template import Json, Spec, as_per_worker, without_nulls
from spanloom_schemas.spec.quantity import Amounts
from spanloom_schemas.spec.workload_kinds import PodSetRule, WorkloadKind

GPU_VENDORS: dict[str, Vendor] = {"nvidia.com/gpu": "nvidia", "amd.com/gpu": "amd"}

_KEY = re.compile(r"\[([^\]]+)\]|([^.\[]+)")
_WHOLE_NUMBER = re.compile(r"[0-9]{1,10}")


class PodSetSpec(Struct, frozen=True):
    """The pods of a workload that share a template."""

    name: str
    count: int
    group_size: int | None  # None: its pods are not numbered in groups
    first_index: int  # what `index_label` holds on the first pod
    place: str  # of the template
    template: Json

    def resources(self) -> "PodResources":
        """Returns what each pod requests, with its sidecars, init containers and overhead."""
        try:
            spec = msgspec.convert(without_nulls(self.template.get("spec", {})), Spec)
        except msgspec.ValidationError as error:
            raise InputError(str(error), place=key_path(self.place, "spec")) from None
        return PodResources.of(spec.requested(spec.worker.resources.requested))


class PodResources(Struct, frozen=True):
    gpus: int
    vendor: Vendor | None
    per_worker: PerWorker
    requests: Amounts  # of every resource

    @classmethod
    def of(cls, requests: Amounts) -> "PodResources":
        resource = max(GPU_VENDORS, key=requests.__getitem__)
        gpus = requests[resource] // 1000
        return cls(gpus, GPU_VENDORS[resource] if gpus else None, as_per_worker(requests), requests)


def pod_sets_of(kind: WorkloadKind, tree: Json) -> list[PodSetSpec]:
    """Returns the pod sets of one gang of the object, in the order of their ranks, less any with no pods."""
    from_one = kind.index_from_one_if is not None and value_at(tree, kind.index_from_one_if) is True
    found = [
        pods
        for rule in kind.pod_sets
        for name, member, place in _members(rule, tree)
        if (pods := _pod_set(rule, name, member, place, int(from_one and name not in kind.first)))
    ]
    return sorted(found, key=lambda pods: pods.name not in kind.first)


def gang_count(kind: WorkloadKind, tree: Json) -> int:
    return _count(tree, kind.gangs, 1, "")


def rank_of(kind: WorkloadKind, pod_sets: Sequence[PodSetSpec], labels: Mapping[str, str]) -> int | None:
    """Returns a pod's index in its gang, or None if its labels do not give one of the gang's places."""
    if kind.role_label is None:
        return _index(labels, kind.index_label, sum(pods.count for pods in pod_sets))
    before = 0
    for pods in pod_sets:
        if pods.name == labels.get(kind.role_label):
            size = pods.group_size or pods.count
            group = _index(labels, kind.group_label, pods.count // size)
            index = _index(labels, kind.index_label, size, pods.first_index)
            return None if group is None or index is None else before + group * size + index
        before += pods.count
    return None


def value_at(tree: Any, path: str) -> Any:
    """Returns the value at a path of the table, or None."""
    for key in keys_of(path):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def keys_of(path: str) -> list[str]:
    return [bracketed or plain for bracketed, plain in _KEY.findall(path)]


def _members(rule: PodSetRule, tree: Json) -> Iterator[tuple[str, Any, str]]:
    """Yields the name, the tree and the place of each of the rule's pod sets."""
    if rule.each is None:
        yield rule.name, tree, ""
    elif isinstance(members := value_at(tree, rule.each), dict):
        yield from ((key.lower(), member, key_path(rule.each, key)) for key, member in members.items())
    elif isinstance(members, list):
        for index, member in enumerate(members):
            name = rule.name_at and value_at(member, rule.name_at)
            yield str(name or f"{rule.name}-{index}"), member, f"{rule.each}[{index}]"
    elif members is not None:
        raise InputError("must be a list or a mapping", place=rule.each)


def _pod_set(rule: PodSetRule, name: str, member: Any, place: str, first_index: int) -> PodSetSpec | None:
    size = _count(member, rule.count, rule.default_count, place)
    size = min(size, _count(member, rule.at_most, size, place)) - rule.less
    groups = _count(member, rule.groups, rule.default_groups, place)
    groups = max(groups, _count(member, rule.min_groups, 0, place))
    count = size * min(groups, _count(member, rule.max_groups, groups, place))
    if count <= 0 or (rule.unless and value_at(member, rule.unless) is True):
        return None
    path = rule.template if value_at(member, rule.template) else rule.or_template or rule.template
    if not isinstance(template := value_at(member, path), dict):
        raise InputError("there must be a pod template here", place=_place(place, path))
    return PodSetSpec(name, count, size if rule.groups else None, first_index, _place(place, path), template)


def _count(tree: Any, path: str | None, default: int, place: str) -> int:
    if path is None or (value := value_at(tree, path)) is None:
        return default
    if not _WHOLE_NUMBER.fullmatch(str(value)):  # an annotation holds its number as text
        raise InputError(f"must be a whole number, not {quote(str(value))}", place=_place(place, path))
    return int(value)


def _index(labels: Mapping[str, str], label: str | None, size: int, first: int = 0) -> int | None:
    if size == 1:
        return 0
    text = labels.get(label or "", "")
    return int(text) - first if _WHOLE_NUMBER.fullmatch(text) and 0 <= int(text) - first < size else None


def _place(parent: str, path: str) -> str:
    return ".".join(filter(None, (parent, *keys_of(path))))
