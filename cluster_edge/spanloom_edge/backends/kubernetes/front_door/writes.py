"""The front door's changes to other people's objects. Each applies only to the object as it was seen."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.front_door.objects import SAVED, SUSPENDED, Watched, WatchedPod
from spanloom_edge.backends.kubernetes.writer import Writer
from spanloom_schemas.spec.edge import Toleration
from spanloom_schemas.spec.workload_pods import keys_of, value_at

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_MAX_MESSAGE = 1024
_REWORD_AFTER_S = 30
_REPEAT_AFTER_S = 1800  # Kubernetes keeps an event for an hour


async def annotate(writer: Writer, owner: Watched, annotations: Json, suspend: bool | None = None) -> None:
    """Sets or, with None, removes annotations, and sets `suspend` if given."""
    change: object = suspend
    for key in reversed(keys_of(owner.kind.suspend or "")):
        change = {key: change}
    spec = change if suspend is not None and isinstance(change, dict) else {}
    await writer.merge(owner.path, spec | {"metadata": _as_seen(owner) | {"annotations": annotations}})


async def suspend(writer: Writer, owner: Watched) -> None:
    if not owner.is_suspended:
        await annotate(writer, owner, {SUSPENDED: "true"}, suspend=True)


async def resume(writer: Writer, owner: Watched) -> None:
    """Undoes the edge's own suspension, and no other."""
    if SUSPENDED in owner.annotations:
        await annotate(writer, owner, {SUSPENDED: None}, suspend=False)


async def keep_path(writer: Writer, owner: Watched, path: str) -> None:
    """Records a checkpoint's path for the owner's next job. It holds whatever else has changed since."""
    if path != owner.saved_path:
        annotations = {SAVED: f"{owner.uid}:{path}"}
        await writer.merge(owner.path, {"metadata": {"uid": owner.uid, "annotations": annotations}})


async def release(
    writer: Writer, pod: WatchedPod, node: str | None, tolerated: Iterable[Toleration], annotations: Json
) -> None:
    """Lifts the pod's only gate, and in the same write pins it to the node, if given."""
    spec: Json = {"schedulingGates": None}
    if node:
        pin = {"key": "metadata.name", "operator": "In", "values": [node]}
        terms = value_at(pod.tree, f"spec.affinity.nodeAffinity.{_REQUIRED}.nodeSelectorTerms") or [{}]
        pinned = [term | {"matchFields": [*term.get("matchFields", ()), pin]} for term in terms]
        spec["affinity"] = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": pinned}}}
        own = pod.tree["spec"].get("tolerations", [])
        spec["tolerations"] = own + [each for each in msgspec.to_builtins(list(tolerated)) if each not in own]
    await writer.merge(pod.path, {"metadata": _as_seen(pod) | {"annotations": annotations}, "spec": spec})


async def evict(writer: Writer, pod: WatchedPod) -> None:
    """Deletes a pod with its own grace, marked so that a failure policy can tell that it did not fail."""
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "StoppedBySpanloom"}
    await writer.patch_status(pod.path, pod.uid, {"conditions": [condition]})
    await writer.remove(pod.path, pod.uid)


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _as_seen(watched: Watched) -> Json:
    return {"uid": watched.uid, "resourceVersion": watched.metadata["resourceVersion"]}


class Events:
    """Records what `kubectl describe` shows. A reason that keeps changing is reworded only so often."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._said: dict[tuple[str, str], tuple[str, str, float]] = {}  # by UID and topic

    async def say(self, about: Watched, reason: str, message: str, topic: str = "") -> None:
        now_s = time.monotonic()
        said_reason, said_message, said_s = self._said.get((about.uid, topic), ("", "", now_s))
        pause_s = _REPEAT_AFTER_S if message == said_message else _REWORD_AFTER_S
        if reason == said_reason and now_s < said_s + pause_s:
            return
        subject = {"apiVersion": about.kind.api_version, "kind": about.kind.kind, "uid": about.uid}
        event = {
            "metadata": {"generateName": "spanloom-"},
            "involvedObject": subject | {"namespace": about.namespace, "name": about.name},
            "type": "Warning" if reason in ("Refused", "Failed") else "Normal",
            "reason": reason,
            "message": message[:_MAX_MESSAGE],
            "source": {"component": "spanloom"},
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), timestamp()),
        }
        await self._writer.add(f"/api/v1/namespaces/{about.namespace}/events", event)
        self._said[about.uid, topic] = reason, message, now_s

    def keep_only(self, uids: set[str]) -> None:
        self._said = {about: said for about, said in self._said.items() if about[0] in uids}
