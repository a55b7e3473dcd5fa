"""Removes an edge from its cluster: deletes its gated pods and its budgets, and leaves its running ones."""

import asyncio
from http import HTTPStatus
from pathlib import Path

from spanloom_edge.backends.kubernetes.client.api import Api, ApiError, Page, Status, connect, list_all, pages
from spanloom_edge.backends.kubernetes.client.objects import Pod
from spanloom_edge.backends.kubernetes.lease import LeaderElection
from spanloom_edge.backends.kubernetes.pods.identity import (
    EDGE,
    MANAGER,
    MANAGER_LABEL,
    Identity,
    identify,
    is_gated,
)
from spanloom_edge.backends.kubernetes.writer import BUDGETS, Writer, for_each
from spanloom_schemas.spec.edge import EdgeConfig

_STOP_TIMEOUT_S = 60  # for the edge's pod to end, on top of the Lease's duration


async def withdraw(config: EdgeConfig, kubeconfig: Path | None, deployment: str | None) -> int:
    """Stops the edge, takes its Lease and deletes its gated pods. Returns how many, or raises ApiError."""
    async with connect(kubeconfig) as api:
        if deployment is not None:
            path = f"/apis/apps/v1/namespaces/{config.lease.namespace}/deployments/{deployment}/scale"
            await api.call("PATCH", path, {"spec": {"replicas": 0}})
        election = LeaderElection(api, config.lease)
        try:
            # While the Lease is ours, no edge makes or releases a pod.
            await asyncio.wait_for(election.acquire(), config.lease.duration_s + _STOP_TIMEOUT_S)
        except TimeoutError:
            message = f"cannot take the Lease {config.lease.name}: stop the edge first"
            raise ApiError(Status(HTTPStatus.LOCKED, message)) from None
        renewing = asyncio.create_task(election.keep())
        try:
            writer = Writer(api, lambda: election.is_held)
            await _remove_budgets(api, config, writer)
            return await remove_gated(api, config, writer)
        finally:
            renewing.cancel()
            await election.release()


async def _remove_budgets(api: Api, config: EdgeConfig, writer: Writer) -> None:
    """With no edge to move their pods, the budgets would hold up every drain."""
    for budgets in map(BUDGETS.format, set(config.namespaces.values())):
        for budget in await list_all(api, budgets, labelSelector=f"{MANAGER_LABEL}={MANAGER}"):
            metadata = budget["metadata"]
            if metadata.get("annotations", {}).get(EDGE) == f"{config.region}/{config.cluster}":
                await writer.remove(f"{budgets}/{metadata['name']}")


async def remove_gated(api: Api, config: EdgeConfig, writer: Writer) -> int:
    """Deletes the edge's gated pods and returns their number. It lists them, as the cache may lag."""

    async def remove(pod: Pod, identity: Identity) -> None:
        if pod.spec.resource_claims:
            await writer.delete_claim(identity.pod_set, identity.worker)
        await writer.delete_pod(identity.pod_set, identity.worker, 0)

    unbound = pages(api, "/api/v1/pods", Page[Pod], fieldSelector="spec.nodeName=")
    gated = [
        (pod, identity)
        async for page in unbound
        for pod in page.items or ()
        if is_gated(pod) and (identity := identify(pod.metadata, config))
    ]
    await for_each(gated, lambda pair: remove(*pair))
    return len(gated)
