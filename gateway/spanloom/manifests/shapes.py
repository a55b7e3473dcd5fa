"""Reads a Kubernetes object as kubectl would, into a struct that has only the keys that Spanloom honours."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import fields

from spanloom_edge.backends.kubernetes.pods.template import without_nulls
from spanloom_schemas.errors import InputError, key_path
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.parsing.tree import MAX_DEPTH, PlainScalar
from spanloom_schemas.values import Name

Json = dict[str, Any]
Size = Annotated[int, Meta(ge=0, le=2**31 - 1)]
PositiveSize = Annotated[int, Meta(ge=1, le=2**31 - 1)]
T = TypeVar("T")

PLACEHOLDER = re.compile(r"\$\{\w+[^}]*\}|\$[A-Za-z_]\w*|<[\w -]+>")

_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false"}
# The API server writes these, so an object that was saved from a cluster has them.
_RECORDS = {
    "status",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "managedFields",
    "selector",
}
# Values that ask for what a gang does anyway.
_AS_A_GANG_DOES: dict[str, tuple[object, ...]] = {
    "namespace": ("default",),
    "cleanPodPolicy": ("None", "Running"),
    "podReplacementPolicy": ("Failed", "TerminatingOrFailed"),
    "successPolicy": ({"operator": "All"},),
    "startupPolicy": ("LeaderCreated", {"startupPolicyOrder": "AnyOrder"}),
    "restartStrategy": ("Recreate", "BlockingRecreate"),
    "restartPolicy": ("RecreateGroupOnPodRestart",),
    "publishNotReadyAddresses": (True,),
    "groupName": ("default",),
    "type": ("RollingUpdate",),
    "partition": (0,),
    "scheme": ("HTTP",),
    "successThreshold": (1,),
}
_INSTEAD = {
    key: instead
    for keys, instead in {
        "namespace": "the edge puts the pods in their tenant's namespace",
        "ttlSecondsAfterFinished cleanPodPolicy": "the edge decides how long ended pods stay",
        "successPolicy": "a job succeeds when every worker has",
        "startupPolicy dependsOn": "a gang's workers all start together",
        "restartStrategy restartPolicy": "a gang restarts whole",
        "podFailurePolicy rules backoffLimitPerIndex maxFailedIndexes": "any worker's failure uses a retry",
        "initialDelaySeconds": "a replica is checked from its start",
        "metrics": "an elastic job grows into free GPUs, whatever its metrics",
        "schedulingPolicy managedBy": "Spanloom schedules the gang",
        "volumeClaimPolicies volumeClaimTemplates": "no claim is made; name one that exists in `volumes`",
    }.items()
    for key in keys.split()
}


class Note(NamedTuple):
    """Something that a manifest asks for, and does not get."""

    place: str
    instead: str


class Shape(Struct, frozen=True, rename="camel"):
    pass


class Metadata(Shape, frozen=True):
    name: Name | None = None
    generate_name: Name | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)


class Object(Shape, frozen=True):
    api_version: str
    kind: Name
    metadata: Metadata


def plain(tree: object) -> Any:
    return without_nulls(convert_tree(_as_yaml_1_1(tree, 0), Any))


def shaped(tree: object, shape: type[T]) -> T:
    try:
        return convert_tree(tree, shape)
    except InputError as error:
        if found := PLACEHOLDER.search(error.cause):
            raise InputError(unfilled(found[0]), place=error.place) from None
        raise


def unfilled(placeholder: str) -> str:
    tool = ", as `envsubst` does" if placeholder.startswith("$") else ""
    return f"{placeholder} is a placeholder; fill it in first{tool}"


def unread(tree: Any, value: object, place: str = "") -> Iterator[Note]:
    """The keys of the tree for which the struct that was made of it has no field."""
    if isinstance(value, Shape):
        known = {each.encode_name: each.name for each in fields(value)}
        for key, inner in tree.items():
            if key in known:
                yield from unread(inner, getattr(value, known[key]), key_path(place, key))
            elif not _asks_nothing(key, inner):
                yield Note(key_path(place, key), _INSTEAD.get(key, "Spanloom does not read this key"))
    elif isinstance(value, tuple):
        for index, inner in enumerate(value):
            yield from unread(tree[index], inner, f"{place}[{index}]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from unread(tree[key], inner, key_path(place, key))


def _asks_nothing(key: str, value: object) -> bool:
    return key in _RECORDS or value is False or value in ({}, [], *_AS_A_GANG_DOES.get(key, ()))


def _as_yaml_1_1(tree: object, depth: int) -> object:
    """Kubernetes reads the older YAML, in which `defaultMode: 0644` is octal and `yes` is true."""
    if isinstance(tree, PlainScalar):
        return PlainScalar(_SWITCHES.get(tree.text.lower()) or re.sub(r"\A0(?=[0-7]+\Z)", "0o", tree.text))
    if isinstance(tree, dict) and depth < MAX_DEPTH:
        return {key: _as_yaml_1_1(value, depth + 1) for key, value in tree.items()}
    if isinstance(tree, list) and depth < MAX_DEPTH:
        return [_as_yaml_1_1(item, depth + 1) for item in tree]
    return tree
