"""Checks what an edge needs of its cluster and of NATS, and changes nothing."""

from collections.abc import Awaitable
from pathlib import Path

from spanloom_edge.backends.kubernetes.client.api import ApiError, connect
from spanloom_edge.backends.kubernetes.doctor.connection import check_nats
from spanloom_edge.backends.kubernetes.doctor.findings import Finding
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
            *await _run_check("permissions", check_permissions(api, config, service_account)),
            *await _run_check("nodes", check_nodes(api, config)),
            *_check_isolation(config),
            *await check_nats(nats_url, config),
        ]


async def _run_check(check: str, findings: Awaitable[list[Finding]]) -> list[Finding]:
    try:
        return await findings
    except ApiError as error:
        remedy = _REMEDIES.get(error.status.code)
        return [Finding(check, "failed", f"The check could not be made: {error}.", remedy)]


def _check_isolation(config: EdgeConfig) -> list[Finding]:
    """Reports what could leave a slice's NetworkPolicy without effect."""
    if config.mode == "observe":
        return []
    message = "No API says whether the network plugin enforces the NetworkPolicies that isolate slices."
    findings = [Finding("isolation", "unchecked", message)]
    if config.templates.host_network:
        message = "Templates may use the host's network, where no NetworkPolicy isolates a slice's pods."
        findings.append(Finding("isolation", "warning", message, "turn `templates.host_network` off"))
    return findings
