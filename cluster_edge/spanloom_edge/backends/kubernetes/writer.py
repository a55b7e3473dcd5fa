"""Makes the edge's changes to pods, and to the objects that go with them."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from http import HTTPStatus
from typing import TypeVar

import msgspec

from spanloom_edge.backends.kubernetes.client.api import DRA, MERGE, Api, ApiError, Status
from spanloom_edge.backends.kubernetes.client.objects import Json, Metadata, Namespace, Pod
from spanloom_edge.backends.kubernetes.pods import nvlink
from spanloom_edge.backends.kubernetes.pods.builder import Manifests, quantities, release_patch
from spanloom_edge.backends.kubernetes.pods.identity import (
    EDGE,
    MANAGER,
    MANAGER_LABEL,
    POD_SET_LABEL,
    SERVING_LABEL,
    Identity,
    PodSet,
)
from spanloom_edge.backends.kubernetes.pods.network import SERVICES
from spanloom_schemas.log.gang import Rendezvous
from spanloom_schemas.spec.quantity import Amounts

T = TypeVar("T")

BUDGETS = "/apis/policy/v1/namespaces/{}/poddisruptionbudgets"

_MAX_IN_FLIGHT = 32


class Writer:
    """Writes to the API server, checking `may_write` before each request. Every method is safe to retry."""

    def __init__(self, api: Api, may_write: Callable[[], bool]) -> None:
        self._api, self._may_write = api, may_write
        self._slots = asyncio.Semaphore(_MAX_IN_FLIGHT)
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_MAX_IN_FLIGHT))
        self._in_flight: set[asyncio.Task[bytes]] = set()

    async def namespace(self, name: str) -> Namespace:
        """Reads a namespace afresh, since a pod whose owner has another UID would be deleted."""
        return msgspec.json.decode(
            await self._write("GET", f"/api/v1/namespaces/{name}", None), type=Namespace
        )

    def turn_to_create(self, namespace: str) -> asyncio.Semaphore:
        """Hold this to build and create a pod. Other namespaces then wait behind only a few of this one's."""
        return self._turns[namespace]

    async def create(self, pod_set: PodSet, manifests: Manifests) -> None:
        created = await self._create_pod(pod_set, manifests)
        if manifests.compute_domain:
            await self._write("POST", _compute_domains(pod_set), _owned(manifests.compute_domain, created))
        if manifests.claim:
            await self._write("POST", _claims(pod_set), _owned(manifests.claim, created))
        if manifests.peers:
            await self._share_service(pod_set, _owned(manifests.peers, created))

    async def dry_run(self, pod_set: PodSet, manifests: Manifests) -> None:
        """Puts a pod through the API server's validation and admission, and stores nothing."""
        await self._create_pod(pod_set, manifests, dryRun="All")

    async def release(self, pod_set: PodSet, worker: int, rendezvous: Rendezvous | None) -> None:
        await self._write_if_exists("PATCH", pod_path(pod_set, worker), release_patch(rendezvous))

    async def drain(self, pod_set: PodSet) -> None:
        await self._write_if_exists(
            "PATCH", pod_path(pod_set, 0), {"metadata": {"labels": {SERVING_LABEL: "false"}}}
        )

    async def resize(self, identity: Identity, requests: Amounts) -> None:
        container = {"name": identity.container, "resources": {"requests": quantities(requests)}}
        path = f"{pod_path(identity.pod_set, identity.worker)}/resize"
        await self._write("PATCH", path, {"spec": {"containers": [container]}})

    async def create_budget(self, pod_set: PodSet, workers: int, owner: Metadata) -> None:
        """Creates a PodDisruptionBudget under which none of the pods can be evicted."""
        budget = {
            "metadata": {
                "name": pod_set.prefix,
                "labels": {MANAGER_LABEL: MANAGER},
                "annotations": {EDGE: f"{pod_set.region}/{pod_set.cluster}"},
            },
            "spec": {"minAvailable": workers, "selector": {"matchLabels": {POD_SET_LABEL: pod_set.prefix}}},
        }
        try:
            await self._write("POST", BUDGETS.format(pod_set.namespace), _owned(budget, owner))
        except ApiError as error:
            if error.status.code != HTTPStatus.CONFLICT:
                raise

    async def delete_budget(self, pod_set: PodSet) -> None:
        await self.remove(f"{BUDGETS.format(pod_set.namespace)}/{pod_set.prefix}")

    async def delete_compute_domain(self, pod_set: PodSet) -> None:
        await self.remove(f"{_compute_domains(pod_set)}/{pod_set.prefix}")

    async def delete_pod(self, pod_set: PodSet, worker: int, grace_s: int) -> None:
        # With no grace at all the pod would vanish while its processes still had the GPUs.
        await self._write_if_exists(
            "DELETE", pod_path(pod_set, worker), {"gracePeriodSeconds": max(grace_s, 1)}
        )

    async def delete_claim(self, pod_set: PodSet, worker: int) -> None:
        await self._write_if_exists("DELETE", f"{_claims(pod_set)}/{pod_set.pod_name(worker)}", None)

    async def add(self, collection: str, manifest: Json) -> None:
        await self._write("POST", collection, manifest)

    async def patch_spec(self, path: str, spec: Json) -> None:
        if "ports" in spec:  # a Service's would be merged with those that it has
            spec = spec | {"ports": [*spec["ports"], {"$patch": "replace"}]}
        await self._write("PATCH", path, {"spec": spec})

    async def merge(self, path: str, patch: Json) -> None:
        await self._write(MERGE, path, patch)

    async def patch_status(self, path: str, uid: str, status: Json) -> None:
        await self._write_if_exists("PATCH", f"{path}/status", {"metadata": {"uid": uid}, "status": status})

    async def remove(self, path: str, uid: str | None = None) -> None:
        await self._write_if_exists("DELETE", path, {"preconditions": {"uid": uid}} if uid else None)

    async def wait_for_writes(self) -> None:
        """Waits for the writes of cancelled callers, which may still take effect."""
        await asyncio.gather(*self._in_flight, return_exceptions=True)

    async def _create_pod(self, pod_set: PodSet, manifests: Manifests, **query: object) -> Metadata:
        post = partial(self._write, "POST", _pods(pod_set), fieldValidation="Strict", **query)
        try:
            created = await post(manifests.pod)
        except ApiError as error:
            is_refused = error.status.code in (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
            if not (is_refused and manifests.pod_without_share):
                raise
            created = await post(manifests.pod_without_share)
        return msgspec.json.decode(created, type=Pod).metadata

    async def _share_service(self, pod_set: PodSet, service: Json) -> None:
        """Creates a headless Service, or adds an owner to an earlier run's. Another's is left alone."""
        services, metadata = SERVICES.format(pod_set.namespace), service["metadata"]
        try:
            await self._write("POST", services, service)
        except ApiError as error:
            if error.status.code != HTTPStatus.CONFLICT:
                raise
            path = f"{services}/{metadata['name']}"
            found = msgspec.json.decode(await self._write("GET", path, None))["metadata"]
            if metadata["labels"].items() <= found.get("labels", {}).items():
                await self._write("PATCH", path, {"metadata": metadata | {"uid": found["uid"]}})

    async def _write_if_exists(self, method: str, path: str, body: Json | None) -> None:
        try:
            await self._write(method, path, body)
        except ApiError as error:
            if error.status.code != HTTPStatus.NOT_FOUND:  # the informer will report the deletion
                raise

    async def _write(self, method: str, path: str, body: Json | None, /, **query: object) -> bytes:
        async with self._slots:
            if not self._may_write():
                raise ApiError(Status(HTTPStatus.LOCKED, "the edge only observes, or has lost its Lease"))
            call = asyncio.create_task(self._api.call(method, path, body, **query))
            self._in_flight.add(call)
            call.add_done_callback(self._in_flight.discard)
            return await asyncio.shield(call)


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[object]]) -> None:
    """Runs `act` on the items concurrently. An error stops new calls, and is raised once the rest end."""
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


def _owned(manifest: Json, pod: Metadata) -> Json:
    """Returns the manifest with the pod as its owner, so that Kubernetes deletes it with the pod."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [owner]}}


def pod_path(pod_set: PodSet, worker: int) -> str:
    return f"{_pods(pod_set)}/{pod_set.pod_name(worker)}"


def _pods(pod_set: PodSet) -> str:
    return f"/api/v1/namespaces/{pod_set.namespace}/pods"


def _claims(pod_set: PodSet) -> str:
    return f"{DRA}/namespaces/{pod_set.namespace}/resourceclaims"


def _compute_domains(pod_set: PodSet) -> str:
    return f"/apis/{nvlink.API_VERSION}/namespaces/{pod_set.namespace}/computedomains"
