"""Checks what an edge needs of its cluster and of NATS. It changes nothing."""

from collections.abc import Awaitable
from pathlib import Path

from spanloom_edge.backends.kubernetes.client.api import ApiError, connect
from spanloom_edge.backends.kubernetes.doctor.connection import check_nats
from spanloom_edge.backends.kubernetes.doctor.findings import Finding
from spanloom_edge.backends.kubernetes.doctor.isolation import check_isolation
from spanloom_edge.backends.kubernetes.doctor.nodes import check_nodes
from spanloom_edge.backends.kubernetes.doctor.permissions import check_permissions
from spanloom_schemas.spec.edge import EdgeConfig

__all__ = ["Finding", "examine"]

_REMEDIES = {
    0: "check the API server's address, and that it can be reached from here",
    401: "renew the credential",
    403: "grant that, or run this as someone who has it",
}


async def run_checks(
    config: EdgeConfig, kubeconfig: Path | None, service_account: str | None, nats_url: str | None
) -> list[Finding]:
    async with connect(kubeconfig) as api:
        return [
            *await _asking("permissions", check_permissions(api, config, service_account)),
            *await _asking("nodes", check_nodes(api, config)),
            *check_isolation(config),
            *await check_nats(nats_url, config),
        ]


async def _asking(check: str, findings: Awaitable[list[Finding]]) -> list[Finding]:
    try:
        return await findings
    except ApiError as error:
        return [
            Finding(
                check, "failed", f"The check could not be made: {error}.", _REMEDIES.get(error.status.code)
            )
        ]
