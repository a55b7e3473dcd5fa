"""Creates, updates and deletes the Services and NetworkPolicies that the edge's parts need.

They are few and seldom change, so it lists them periodically instead of watching them.
"""

import asyncio
import contextlib
import logging
import math
import time
from http import HTTPStatus

from spanloom_edge.backends.kubernetes.client.api import ApiError, list_all
from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.controllers.context import Context
from spanloom_edge.backends.kubernetes.pods import network
from spanloom_edge.backends.kubernetes.pods.admission import MAX_MESSAGE, Refusal
from spanloom_edge.backends.kubernetes.pods.identity import EDGE, MANAGER, MANAGER_LABEL
from spanloom_edge.backends.kubernetes.pods.network import POLICIES, SERVICES, ObjectRef
from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.wire.assignments import Gang, Part

_log = logging.getLogger(__name__)

_TICK_S = 1
_LIST_EVERY_S = 10
_KINDS = {SERVICES: "Service", POLICIES: "NetworkPolicy"}


class NetworkController:
    def __init__(self, context: Context) -> None:
        self._api, self._context = context.api, context
        self._owner = {EDGE: f"{context.config.region}/{context.config.cluster}"}
        self._parts: dict[AttemptId, tuple[Part, str]] = {}  # with their namespaces
        self._present: dict[ObjectRef, Json] = {}  # the specs of the edge's own, as last listed or written
        self._listed_s: dict[tuple[str, str], float] = {}  # by kind and namespace
        self._unwanted_since_s: dict[ObjectRef, float] = {}
        self._errors: dict[ObjectRef, Reason] = {}  # of the last pass
        self._due, self._next_pass = asyncio.Event(), asyncio.Event()

    def track(self, part: Part, namespace: str) -> None:
        if network.required_objects(part.gang, namespace):
            self._parts[part.attempt] = part, namespace
            self.wake()

    async def ensure(self, part: Part, namespace: str) -> Refusal | None:
        """Tracks a part and waits until its objects exist. Returns a refusal if one cannot be made."""
        if not (refs := network.required_objects(part.gang, namespace)):
            return None
        if conflict := self._conflict(part.gang, namespace):
            return Refusal(_name_taken(conflict))
        self.track(part, namespace)
        await self._next_pass.wait()
        return next((Refusal(self._errors[ref]) for ref in refs if ref in self._errors), None)

    def untrack(self, attempt: AttemptId) -> None:
        if self._parts.pop(attempt, None):
            self.wake()

    def wake(self) -> None:
        self._due.set()

    async def run(self) -> None:
        """Reconciles the objects until cancelled."""
        while True:
            self._due.clear()
            this_pass, self._next_pass = self._next_pass, asyncio.Event()
            latest = self._context.core.part
            wanted = network.desired_specs(
                (latest(attempt) or part, namespace) for attempt, (part, namespace) in self._parts.items()
            )
            await self._write(wanted)
            this_pass.set()
            if self._context.core.version is not None:  # or the edge may not know yet what it runs
                await self._delete_unused(wanted)
            await wait_up_to(_TICK_S, self._due.wait())

    def _conflict(self, gang: Gang, namespace: str) -> ObjectRef | None:
        """Returns an object that the gang needs and that another tenant in the namespace already uses."""
        needed = set(network.required_objects(gang, namespace))
        others = ((part, where) for part, where in self._parts.values() if part.gang.tenant != gang.tenant)
        taken = (ref for part, where in others for ref in network.required_objects(part.gang, where))
        return next((ref for ref in taken if ref in needed), None)

    async def _write(self, wanted: dict[ObjectRef, Json]) -> None:
        errors = {}
        for ref, spec in wanted.items():
            try:
                await self._refresh(ref.kind, ref.namespace)
                await self._put(ref, spec)
            except ApiError as error:
                self._listed_s.pop((ref.kind, ref.namespace), None)  # the write may have landed
                errors[ref] = _error_reason(ref, error)
                if errors[ref] != self._errors.get(ref):
                    _log.warning("%s", errors[ref].message)
        self._errors = errors

    async def _put(self, ref: ObjectRef, spec: Json) -> None:
        if ref not in self._present:
            metadata = {"name": ref.name, "labels": {MANAGER_LABEL: MANAGER}, "annotations": self._owner}
            await self._context.writer.add(ref.collection, {"metadata": metadata, "spec": spec})
        elif not _covers(self._present[ref], spec):
            await self._context.writer.patch_spec(f"{ref.collection}/{ref.name}", spec)
        self._present[ref] = spec

    async def _delete_unused(self, wanted: dict[ObjectRef, Json]) -> None:
        for namespace in set(self._context.config.namespaces.values()):
            for kind in _KINDS:
                with contextlib.suppress(ApiError):  # reported only when a part needs this kind
                    await self._refresh(kind, namespace)
        now_s = time.monotonic()
        self._unwanted_since_s = {
            ref: self._unwanted_since_s.get(ref, now_s)
            for ref, spec in self._present.items()
            if ref not in wanted and not self._context.cache.runs_any(network.selector_of(spec))
        }
        for ref, since_s in self._unwanted_since_s.items():
            if ref.kind == POLICIES or now_s >= since_s + self._context.config.keep_service_s:
                del self._present[ref]  # if it is still there, the next list says so
                try:
                    await self._context.writer.remove(f"{ref.collection}/{ref.name}")
                except ApiError as error:
                    _log.warning("cannot remove %s, and keeps trying: %s", _described(ref), error)

    async def _refresh(self, kind: str, namespace: str) -> None:
        if time.monotonic() < self._listed_s.get((kind, namespace), -math.inf) + _LIST_EVERY_S:
            return
        self._listed_s[kind, namespace] = time.monotonic()
        items = await list_all(self._api, kind.format(namespace), labelSelector=f"{MANAGER_LABEL}={MANAGER}")
        self._present = {
            ref: spec for ref, spec in self._present.items() if (ref.kind, ref.namespace) != (kind, namespace)
        }
        for item in items:
            if self._owner.items() <= item["metadata"].get("annotations", {}).items():
                self._present[ObjectRef(kind, namespace, item["metadata"]["name"])] = item["spec"]


def _covers(present: object, wanted: object) -> bool:
    """Returns whether `present` has all of `wanted`. The server and operators may add further fields."""
    if isinstance(present, dict) and isinstance(wanted, dict):
        return all(_covers(present.get(key), value) for key, value in wanted.items())
    if isinstance(present, list) and isinstance(wanted, list):
        return len(present) == len(wanted) and all(map(_covers, present, wanted))
    return present == wanted


def _error_reason(ref: ObjectRef, error: ApiError) -> Reason:
    if error.status.code == HTTPStatus.CONFLICT:
        return _name_taken(ref)
    return Reason("kubernetes_error", f"cannot make {_described(ref)}: {error}"[:MAX_MESSAGE])


def _name_taken(ref: ObjectRef) -> Reason:
    return Reason(
        "name_taken",
        f"{_described(ref)} already exists, and is not this service's: give the service another name",
    )


def _described(ref: ObjectRef) -> str:
    return f"the {_KINDS[ref.kind]} {ref.namespace}/{ref.name}"
