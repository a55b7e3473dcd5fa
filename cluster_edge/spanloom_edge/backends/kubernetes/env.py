"""Writes a container's `env`."""

from collections.abc import Iterable

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_schemas.spec.job import SecretRef

Sources = dict[str, Json]  # by name: a variable's `value` or `valueFrom`

# NVIDIA's runtime gives a container the GPUs that this names, booked or not. CUDA images say `all`.
_VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"


def merged(ours: Sources, written: Iterable[Json]) -> list[Json]:
    """Ours come first, so that the template's can refer to them as `$(NAME)`."""
    theirs = (variable for variable in written if str(variable.get("name")) not in ours)
    return [*({"name": name} | each for name, each in ours.items()), *theirs]


def laid_over(ours: Sources, written: Iterable[Json], has_gpus: bool) -> list[Json]:
    allowed = [variable for variable in merged(ours, written) if variable.get("name") != _VISIBLE_GPUS]
    return allowed if has_gpus else [*allowed, {"name": _VISIBLE_GPUS, "value": "void"}]


def source(value: str | SecretRef) -> Json:
    if isinstance(value, SecretRef):
        return {"valueFrom": {"secretKeyRef": {"name": value.secret, "key": value.key}}}
    return {"value": literal(value)}


def field(path: str) -> Json:
    return {"valueFrom": {"fieldRef": {"fieldPath": path}}}


def literal(text: str) -> str:
    """The kubelet expands `$(NAME)`, and halves `$$`."""
    return text.replace("$", "$$")
