"""What could leave a slice's NetworkPolicy without effect."""

from spanloom_edge.backends.kubernetes.doctor.findings import Finding
from spanloom_schemas.spec.edge import EdgeConfig


def check_isolation(config: EdgeConfig) -> list[Finding]:
    if config.mode == "observe":
        return []
    message = "No API says whether the network plugin enforces the NetworkPolicies that isolate slices."
    findings = [Finding("isolation", "unchecked", message)]
    if config.templates.host_network:
        message = "Templates may use the host's network, where no NetworkPolicy isolates a slice's pods."
        findings.append(Finding("isolation", "warning", message, "turn `templates.host_network` off"))
    return findings
