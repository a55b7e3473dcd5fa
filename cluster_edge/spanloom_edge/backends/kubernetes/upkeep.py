"""Keeps the cluster's Services and NetworkPolicies as the edge's parts need them.

They are few and seldom change, so it lists them now and then rather than watch them.
"""

import asyncio
import contextlib
import logging
import math
import time
from http import HTTPStatus

from spanloom_edge.backends.kubernetes import network
from spanloom_edge.backends.kubernetes.client.api import Api, ApiError
from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.listing import list_all
from spanloom_edge.backends.kubernetes.network import POLICIES, SERVICES, Place
from spanloom_edge.backends.kubernetes.part import Surroundings
from spanloom_edge.backends.kubernetes.pods.admission import MAX_MESSAGE, Refusal
from spanloom_edge.backends.kubernetes.pods.identity import EDGE, MANAGER, MANAGER_LABEL
from spanloom_edge.waiting import at_most
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.wire.assignments import Gang, Part

_log = logging.getLogger(__name__)

_TICK_S = 1
_LIST_EVERY_S = 10
_KINDS = {SERVICES: "Service", POLICIES: "NetworkPolicy"}


class Upkeep:
    def __init__(self, api: Api, around: Surroundings) -> None:
        self._api, self._around = api, around
        self._mark = {EDGE: f"{around.config.region}/{around.config.cluster}"}
        self._parts: dict[AttemptId, tuple[Part, str]] = {}  # with their namespaces
        self._present: dict[Place, Json] = {}  # the specs of the edge's own, as last listed or written
        self._listed_s: dict[tuple[str, str], float] = {}  # by kind and namespace
        self._unwanted_since_s: dict[Place, float] = {}
        self._troubles: dict[Place, Reason] = {}  # of the last pass
        self._due, self._next_pass = asyncio.Event(), asyncio.Event()

    def keep(self, part: Part, namespace: str) -> None:
        if network.places_of(part.gang, namespace):
            self._parts[part.attempt] = part, namespace
            self.wake()

    async def provide(self, part: Part, namespace: str) -> Refusal | None:
        """Keeps what the part needs, and waits until that is in place."""
        if not (places := network.places_of(part.gang, namespace)):
            return None
        if rival := self._rival(part.gang, namespace):
            return Refusal(_name_taken(rival))
        self.keep(part, namespace)
        await self._next_pass.wait()
        return next((Refusal(self._troubles[place]) for place in places if place in self._troubles), None)

    def drop(self, attempt: AttemptId) -> None:
        if self._parts.pop(attempt, None):
            self.wake()

    def wake(self) -> None:
        self._due.set()

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            self._due.clear()
            this_pass, self._next_pass = self._next_pass, asyncio.Event()
            latest = self._around.core.part
            wanted = network.wanted_specs(
                (latest(attempt) or part, namespace) for attempt, (part, namespace) in self._parts.items()
            )
            await self._write(wanted)
            this_pass.set()
            if self._around.core.version is not None:  # or the edge may not know yet what it runs
                await self._sweep(wanted)
            await at_most(_TICK_S, self._due.wait())

    def _rival(self, gang: Gang, namespace: str) -> Place | None:
        """Tenants that share a namespace share its names."""
        mine = set(network.places_of(gang, namespace))
        others = (each for each in self._parts.values() if each[0].gang.tenant != gang.tenant)
        theirs = (place for part, where in others for place in network.places_of(part.gang, where))
        return next((place for place in theirs if place in mine), None)

    async def _write(self, wanted: dict[Place, Json]) -> None:
        troubles = {}
        for place, spec in wanted.items():
            try:
                await self._refresh(place.kind, place.namespace)
                await self._put(place, spec)
            except ApiError as error:
                self._listed_s.pop((place.kind, place.namespace), None)  # the write may have landed
                troubles[place] = _trouble(place, error)
                if troubles[place] != self._troubles.get(place):
                    _log.warning("%s", troubles[place].message)
        self._troubles = troubles

    async def _put(self, place: Place, spec: Json) -> None:
        if place not in self._present:
            metadata = {"name": place.name, "labels": {MANAGER_LABEL: MANAGER}, "annotations": self._mark}
            await self._around.writer.add(place.collection, {"metadata": metadata, "spec": spec})
        elif not _covers(self._present[place], spec):
            await self._around.writer.amend(f"{place.collection}/{place.name}", spec)
        self._present[place] = spec

    async def _sweep(self, wanted: dict[Place, Json]) -> None:
        for namespace in set(self._around.config.namespaces.values()):
            for kind in _KINDS:
                with contextlib.suppress(ApiError):  # only a part that needs the kind makes that news
                    await self._refresh(kind, namespace)
        now_s = time.monotonic()
        self._unwanted_since_s = {
            place: self._unwanted_since_s.get(place, now_s)
            for place, spec in self._present.items()
            if place not in wanted and not self._around.cluster.runs_any(network.selector_of(spec))
        }
        for place, since_s in self._unwanted_since_s.items():
            if place.kind == POLICIES or now_s >= since_s + self._around.config.keep_service_s:
                del self._present[place]  # if it is still there, the next list says so
                try:
                    await self._around.writer.remove(f"{place.collection}/{place.name}")
                except ApiError as error:
                    _log.warning("cannot remove %s, and keeps trying: %s", _described(place), error)

    async def _refresh(self, kind: str, namespace: str) -> None:
        if time.monotonic() < self._listed_s.get((kind, namespace), -math.inf) + _LIST_EVERY_S:
            return
        self._listed_s[kind, namespace] = time.monotonic()
        items = await list_all(self._api, kind.format(namespace), labelSelector=f"{MANAGER_LABEL}={MANAGER}")
        self._present = {
            place: spec
            for place, spec in self._present.items()
            if (place.kind, place.namespace) != (kind, namespace)
        }
        for item in items:
            if self._mark.items() <= item["metadata"].get("annotations", {}).items():
                self._present[Place(kind, namespace, item["metadata"]["name"])] = item["spec"]


def _covers(present: object, wanted: object) -> bool:
    """The server adds defaults, and an operator may add more, such as a Service's type."""
    if isinstance(present, dict) and isinstance(wanted, dict):
        return all(_covers(present.get(key), value) for key, value in wanted.items())
    if isinstance(present, list) and isinstance(wanted, list):
        return len(present) == len(wanted) and all(map(_covers, present, wanted))
    return present == wanted


def _trouble(place: Place, error: ApiError) -> Reason:
    if error.status.code == HTTPStatus.CONFLICT:
        return _name_taken(place)
    return Reason("kubernetes_error", f"cannot make {_described(place)}: {error}"[:MAX_MESSAGE])


def _name_taken(place: Place) -> Reason:
    return Reason("name_taken", f"{_described(place)} is someone else's: give the service another name")


def _described(place: Place) -> str:
    return f"the {_KINDS[place.kind]} {place.namespace}/{place.name}"
