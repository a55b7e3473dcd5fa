"""The owners and pods that the front door watches, and the marks on them that outlast a restart."""

import contextlib
from functools import cached_property

import msgspec
from msgspec import Struct

from spanloom_edge.backends.kubernetes.client.objects import Json, Pod
from spanloom_edge.backends.kubernetes.pods.identity import PREFIX
from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.spec.workload_kinds import WorkloadKind
from spanloom_schemas.spec.workload_pods import value_at

GATE = f"{PREFIX}admission"
OPTIONS = f"{PREFIX}options"  # the user's: some keys of a job file
KEY = f"{PREFIX}key"  # on an owner: the key of its job
SUSPENDED = f"{PREFIX}suspended"  # on an owner: the edge set its `suspend`, and so may clear it
SAVED = f"{PREFIX}saved"  # on an owner: its UID and its last checkpoint's path, which outlast its job
SEAT = f"{PREFIX}seat"
CHECKPOINT_URL, RESUME_FROM = f"{PREFIX}checkpoint-url", f"{PREFIX}resume-from"


class Seat(Struct, frozen=True):
    """What a released pod was released for."""

    pod: str  # its UID, so that a copy of the pod has no seat
    key: str
    attempt: AttemptId
    position: Position  # of the log that assigned it
    secret: str  # of its checkpoint URL
    worker: int | None  # None: it is not booked, as a launcher with no GPUs is not
    gpus: tuple[int, ...]


class Watched(Struct, frozen=True, dict=True):
    """An object of any kind, as the API server last showed it."""

    kind: WorkloadKind
    tree: Json

    @property
    def metadata(self) -> Json:
        metadata: Json = self.tree["metadata"]
        return metadata

    @property
    def uid(self) -> str:
        return str(self.metadata["uid"])

    @property
    def namespace(self) -> str:
        return str(self.metadata["namespace"])

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def labels(self) -> dict[str, str]:
        return self.metadata.get("labels") or {}

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.get("annotations") or {}

    @property
    def age(self) -> tuple[str, str]:
        """Sorts the oldest first."""
        return self.metadata["creationTimestamp"], self.name

    @property
    def path(self) -> str:
        return f"{api_root(self.kind)}/namespaces/{self.namespace}/{self.kind.plural}/{self.name}"

    @property
    def is_deleted(self) -> bool:
        return "deletionTimestamp" in self.metadata

    @property
    def is_suspended(self) -> bool:
        return self.kind.suspend is not None and self.at(self.kind.suspend) is True

    @property
    def saved_path(self) -> str | None:
        uid, _, path = self.annotations.get(SAVED, "").partition(":")
        return path if uid == self.uid else None  # or it came with a copy

    @property
    def controller(self) -> Json | None:
        return next((ref for ref in self.metadata.get("ownerReferences", ()) if ref.get("controller")), None)

    def at(self, path: str) -> object:
        return value_at(self.tree, path)

    def has_condition(self, *types: str) -> bool:
        conditions = self.at("status.conditions")
        return isinstance(conditions, list) and any(
            value_at(each, "type") in types and value_at(each, "status") == "True" for each in conditions
        )


class WatchedPod(Watched, frozen=True, dict=True):
    @cached_property
    def pod(self) -> Pod:
        return msgspec.convert(self.tree, Pod)

    @cached_property
    def seat(self) -> Seat | None:
        if SEAT in self.annotations and not self.is_gated:
            with contextlib.suppress(msgspec.DecodeError):
                seat = msgspec.json.decode(self.annotations[SEAT], type=Seat)
                return seat if seat.pod == self.uid else None
        return None

    @property
    def is_gated(self) -> bool:
        return any(gate.name == GATE for gate in self.pod.spec.scheduling_gates)

    @property
    def is_live(self) -> bool:
        return not (self.pod.has_ended or self.is_deleted)

    @property
    def waits(self) -> bool:
        return self.is_gated and self.is_live

    @property
    def has_succeeded(self) -> bool:
        """Whether it has done its work. A pod that obeys SIGTERM also exits with 0."""
        return self.pod.status.phase == "Succeeded" and not self.is_deleted


def api_root(kind: WorkloadKind) -> str:
    return f"/apis/{kind.api_version}" if kind.api_group else f"/api/{kind.api_version}"
