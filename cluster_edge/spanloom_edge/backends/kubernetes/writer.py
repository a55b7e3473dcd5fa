"""Every change that the edge makes to its cluster."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus
from typing import TypeVar

import msgspec

from spanloom_edge.backends.kubernetes.client.api import Api, ApiError, Status
from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.cluster import DRA
from spanloom_edge.backends.kubernetes.network import SERVICES
from spanloom_edge.backends.kubernetes.pods.builder import Manifests, release_patch
from spanloom_edge.backends.kubernetes.pods.identity import SERVING_LABEL, PodSet
from spanloom_schemas.log.gang import Rendezvous

T = TypeVar("T")

_MAX_IN_FLIGHT = 32


class Writer:
    """Each method may be called again after an error. `may_write` is asked at the last moment."""

    def __init__(self, api: Api, may_write: Callable[[], bool]) -> None:
        self._api, self._may_write = api, may_write
        self._turns = asyncio.Semaphore(_MAX_IN_FLIGHT)
        self._in_flight: set[asyncio.Task[bytes]] = set()

    async def create(self, hold: PodSet, manifests: Manifests) -> None:
        made = await self._write("POST", _pods(hold), manifests.pod, fieldValidation="Strict")
        if manifests.claim:
            await self._write("POST", _claims(hold), _owned(manifests.claim, made))
        if manifests.peers:
            await self._share_service(hold, _owned(manifests.peers, made))

    async def release(self, hold: PodSet, worker: int, rendezvous: Rendezvous | None) -> None:
        await self._change("PATCH", pod_path(hold, worker), release_patch(rendezvous))

    async def drain(self, hold: PodSet) -> None:
        await self._change("PATCH", pod_path(hold, 0), {"metadata": {"labels": {SERVING_LABEL: "false"}}})

    async def delete_pod(self, hold: PodSet, worker: int, grace_s: int) -> None:
        # With no grace at all the pod would vanish while its processes still had the GPUs.
        await self._change("DELETE", pod_path(hold, worker), {"gracePeriodSeconds": max(grace_s, 1)})

    async def delete_claim(self, hold: PodSet, worker: int) -> None:
        await self._change("DELETE", f"{_claims(hold)}/{hold.pod_name(worker)}", None)

    async def add(self, collection: str, manifest: Json) -> None:
        await self._write("POST", collection, manifest)

    async def amend(self, path: str, spec: Json) -> None:
        if "ports" in spec:  # a Service's would be merged with those that it has
            spec = spec | {"ports": [*spec["ports"], {"$patch": "replace"}]}
        await self._write("PATCH", path, {"spec": spec})

    async def remove(self, path: str) -> None:
        await self._change("DELETE", path, None)

    async def settled(self) -> None:
        """Waits for the writes of cancelled callers, which may land all the same."""
        await asyncio.gather(*self._in_flight, return_exceptions=True)

    async def _share_service(self, hold: PodSet, service: Json) -> None:
        """An earlier run's Service gains an owner. One that is not ours is left to do the job."""
        services, metadata = SERVICES.format(hold.namespace), service["metadata"]
        try:
            await self._write("POST", services, service)
        except ApiError as error:
            if error.status.code != HTTPStatus.CONFLICT:
                raise
            path = f"{services}/{metadata['name']}"
            found = msgspec.json.decode(await self._write("GET", path, None))["metadata"]
            if metadata["labels"].items() <= found.get("labels", {}).items():
                await self._write("PATCH", path, {"metadata": metadata | {"uid": found["uid"]}})

    async def _change(self, method: str, path: str, body: Json | None) -> None:
        try:
            await self._write(method, path, body)
        except ApiError as error:
            if error.status.code != HTTPStatus.NOT_FOUND:  # of which the mirror will tell
                raise

    async def _write(self, method: str, path: str, body: Json | None, **query: object) -> bytes:
        async with self._turns:
            if not self._may_write():
                raise ApiError(Status(HTTPStatus.LOCKED, "the edge only observes, or has lost its Lease"))
            call = asyncio.create_task(self._api.call(method, path, body, **query))
            self._in_flight.add(call)
            call.add_done_callback(self._in_flight.discard)
            return await asyncio.shield(call)


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[object]]) -> None:
    """Many at once. After an error it begins no more, waits for those under way, and raises it."""
    waiting, errors = iter(items), list[ApiError]()

    async def work() -> None:
        for item in waiting:
            try:
                await act(item)
            except ApiError as error:
                errors.append(error)
            if errors:
                return

    await asyncio.gather(*(work() for _ in range(_MAX_IN_FLIGHT)))
    if errors:
        raise errors[0]


def _owned(manifest: Json, pod: bytes) -> Json:
    """So that it goes with its pod, even while no edge is running."""
    metadata = msgspec.json.decode(pod)["metadata"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [owner]}}


def pod_path(hold: PodSet, worker: int) -> str:
    return f"{_pods(hold)}/{hold.pod_name(worker)}"


def _pods(hold: PodSet) -> str:
    return f"/api/v1/namespaces/{hold.namespace}/pods"


def _claims(hold: PodSet) -> str:
    return f"{DRA}/namespaces/{hold.namespace}/resourceclaims"
