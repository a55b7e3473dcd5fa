"""Decodes a Kubernetes object as kubectl would, into a struct of only the keys that Spanloom honours."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import fields

from spanloom_schemas.errors import InputError, key_path
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.parsing.tree import MAX_DEPTH, PlainScalar
from spanloom_schemas.spec.pod_template import without_nulls
from spanloom_schemas.values import Name

Json = dict[str, Any]
Size = Annotated[int, Meta(ge=0, le=2**31 - 1)]
PositiveSize = Annotated[int, Meta(ge=1, le=2**31 - 1)]
T = TypeVar("T")

PLACEHOLDER = re.compile(r"\$\{\w+[^}]*\}|\$[A-Za-z_]\w*|<[\w -]+>")

_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
# The API server writes these, so an object that was saved from a cluster has them.
_SERVER_KEYS = {
    "status",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "managedFields",
    "selector",
}
# Values that ask for what a gang does anyway.
_GANG_DEFAULTS: dict[str, tuple[object, ...]] = {
    "namespace": ("default",),
    "cleanPodPolicy": ("None", "Running"),
    "podReplacementPolicy": ("Failed", "TerminatingOrFailed"),
    "schedulerName": ("volcano", "default-scheduler"),
    "launcherCreationPolicy": ("AtStartup", "WaitForWorkersReady"),
    "shutdownAfterJobFinishes": (True,),
    "submissionMode": ("K8sJobMode", "HTTPMode", "SidecarMode"),
    "progressDeadlineSeconds": (600,),
    "revisionHistoryLimit": (10,),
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
        "initializer": "nothing is downloaded first; do that in an init container",
        "runtimePatches podTemplateOverrides podSpecOverrides": "make the change in the runtime itself",
        "enableInTreeAutoscaling autoscalerOptions": "the cluster keeps the size that it starts with",
        "networkTopology": "placement takes the narrowest domain that has room; `--within` sets a bound",
        "priorityClassName": "give the job a --class or a --priority",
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
    """A warning that a part of a manifest is not honoured, with what happens instead."""

    place: str
    instead: str


class Model(Struct, frozen=True, rename="camel"):
    """The base of the structs that a manifest is decoded into."""


class Metadata(Model, frozen=True):
    name: Name | None = None
    generate_name: Name | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)


class Object(Model, frozen=True):
    api_version: str
    kind: Name
    metadata: Metadata


def plain_tree(tree: object) -> Any:
    return without_nulls(convert_tree(_as_yaml_1_1(tree, 0), Any))


def decode(tree: object, type_: type[T]) -> T:
    try:
        return convert_tree(tree, type_)
    except InputError as error:
        if found := PLACEHOLDER.search(error.cause):
            raise InputError(placeholder_message(found[0]), place=error.place) from None
        raise


def placeholder_message(placeholder: str) -> str:
    tool = ", as `envsubst` does" if placeholder.startswith("$") else ""
    return f"{placeholder} is a placeholder; fill it in first{tool}"


def unread_keys(tree: Any, value: object, place: str = "") -> Iterator[Note]:
    """Yields a note for each key of the tree that the decoded `value` has no field for."""
    if isinstance(value, Model):
        known = {known_field.encode_name: known_field.name for known_field in fields(value)}
        for key, inner in tree.items():
            if key in known:
                yield from unread_keys(inner, getattr(value, known[key]), key_path(place, key))
            elif not _has_no_effect(key, inner):
                yield Note(key_path(place, key), _INSTEAD.get(key, "Spanloom does not read this key"))
    elif isinstance(value, tuple):
        for index, inner in enumerate(value):
            yield from unread_keys(tree[index], inner, f"{place}[{index}]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from unread_keys(tree[key], inner, key_path(place, key))


def _has_no_effect(key: str, value: object) -> bool:
    return key in _SERVER_KEYS or value is False or value in ({}, [], *_GANG_DEFAULTS.get(key, ()))


def _as_yaml_1_1(tree: object, depth: int) -> object:
    """Applies YAML 1.1, which Kubernetes reads: `defaultMode: 0644` is octal, and `yes` is true."""
    if isinstance(tree, PlainScalar):
        return PlainScalar(_BOOLEANS.get(tree.text.lower()) or re.sub(r"\A0(?=[0-7]+\Z)", "0o", tree.text))
    if isinstance(tree, dict) and depth < MAX_DEPTH:
        return {key: _as_yaml_1_1(value, depth + 1) for key, value in tree.items()}
    if isinstance(tree, list) and depth < MAX_DEPTH:
        return [_as_yaml_1_1(item, depth + 1) for item in tree]
    return tree
