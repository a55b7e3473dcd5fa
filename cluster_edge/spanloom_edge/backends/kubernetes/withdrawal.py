"""Takes an edge out of its cluster. Running pods stay; gated ones would wait for ever, so they go."""

import asyncio
from http import HTTPStatus
from pathlib import Path

from spanloom_edge.backends.kubernetes.client.api import Api, ApiError, Status, connect
from spanloom_edge.backends.kubernetes.client.objects import Pod
from spanloom_edge.backends.kubernetes.lease import Leadership
from spanloom_edge.backends.kubernetes.listing import Page, pages
from spanloom_edge.backends.kubernetes.pods.identity import Identity, identify, is_gated
from spanloom_edge.backends.kubernetes.writer import Writer, for_each
from spanloom_schemas.spec.edge import EdgeConfig

_STOP_TIMEOUT_S = 60  # for the edge's pod to end, on top of the Lease's duration


async def withdraw(config: EdgeConfig, kubeconfig: Path | None, deployment: str | None) -> int:
    """Gives the number of pods that it removed. Raises ApiError."""
    async with connect(kubeconfig) as api:
        if deployment is not None:
            path = f"/apis/apps/v1/namespaces/{config.lease.namespace}/deployments/{deployment}/scale"
            await api.call("PATCH", path, {"spec": {"replicas": 0}})
        leadership = Leadership(api, config.lease)
        try:
            # While the Lease is ours, no edge makes or releases a pod.
            await asyncio.wait_for(leadership.acquire(), config.lease.duration_s + _STOP_TIMEOUT_S)
        except TimeoutError:
            message = f"cannot take the Lease {config.lease.name}: stop the edge first"
            raise ApiError(Status(HTTPStatus.LOCKED, message)) from None
        keeping = asyncio.create_task(leadership.keep())
        try:
            return await remove_gated(api, config, Writer(api, lambda: leadership.is_held))
        finally:
            keeping.cancel()
            await leadership.release()


async def remove_gated(api: Api, config: EdgeConfig, writer: Writer) -> int:
    """Asks the server, since a mirror may not have seen the newest."""

    async def remove(pod: Pod, identity: Identity) -> None:
        if pod.spec.resource_claims:
            await writer.delete_claim(identity.hold, identity.worker)
        await writer.delete_pod(identity.hold, identity.worker, 0)

    unbound = pages(api, "/api/v1/pods", Page[Pod], fieldSelector="spec.nodeName=")
    gated = [
        (pod, identity)
        async for page in unbound
        for pod in page.items or ()
        if is_gated(pod) and (identity := identify(pod.metadata, config))
    ]
    await for_each(gated, lambda each: remove(*each))
    return len(gated)
