"""Checks a job's pod template against the operator's security policy."""

from collections.abc import Iterator
from pathlib import PurePosixPath

import msgspec

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.pods.identity import PREFIX
from spanloom_schemas.spec.edge import TemplatePolicy
from spanloom_schemas.spec.pod_template import Container, Template, is_gpu_resource

# The edge decides where a pod goes and which GPUs it has.
_RESERVED = ("nodeName", "schedulerName", "schedulingGates")
# A priority class would let kube-scheduler evict other tenants' pods.
_PRIVILEGED_IN_POD = ("hostPID", "hostIPC", "priorityClassName")
_PRIVILEGED_IN_CONTEXT = (
    "privileged",
    "allowPrivilegeEscalation",
    "seLinuxOptions",
    "sysctls",
    "windowsOptions",
)
# Those of the Pod Security Standard `restricted`, and the keys that are checked separately.
_PLAIN_VOLUME_KEYS = {
    *("configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image", "persistentVolumeClaim"),
    *("projected", "secret", "name", "hostPath"),
}
_APPARMOR = "container.apparmor.security.beta.kubernetes.io/"


def violations(template: Template, policy: TemplatePolicy) -> Iterator[str]:
    """Yields the path of each field that breaks the policy. It quotes no values, as a template is private."""
    spec = template.spec
    yield from (f"spec.{key}" for key in _RESERVED if spec.get(key))
    yield from _unlisted_claims(template, policy)
    if any(key.startswith(PREFIX) for key in template.labels):  # Services and network policies select by them
        yield f"metadata.labels, that start with {PREFIX}"
    if spec.get("hostNetwork") and not policy.host_network:
        yield "spec.hostNetwork"
    for key in ("serviceAccountName", "serviceAccount"):
        if (spec.get(key) or "default") not in ("default", *policy.service_accounts):
            yield f"spec.{key}"
    if not policy.privileged:
        yield from (f"spec.{key}" for key in _PRIVILEGED_IN_POD if spec.get(key))
        yield from (f"spec.securityContext.{key}" for key in _privileges(spec.get("securityContext", {})))
        if any(
            key.startswith(_APPARMOR) and value == "unconfined" for key, value in template.annotations.items()
        ):
            yield "metadata.annotations, for AppArmor"
    for index, volume in enumerate(spec.get("volumes", ())):
        yield from (f"spec.volumes[{index}].{key}" for key in _volume_violations(volume, policy))
    for kind in ("initContainers", "containers"):
        for index, container in enumerate(spec.get(kind, ())):
            is_worker = (kind, index) == ("containers", 0)
            yield from (
                f"spec.{kind}[{index}].{key}" for key in _container_violations(container, is_worker, policy)
            )


def _unlisted_claims(template: Template, policy: TemplatePolicy) -> Iterator[str]:
    for index, claim in enumerate(template.shape.resource_claims):
        if claim.resource_claim_template_name not in policy.claim_templates:
            yield f"spec.resourceClaims[{index}]"


def _container_violations(container: Json, is_worker: bool, policy: TemplatePolicy) -> Iterator[str]:
    context, resources = container.get("securityContext", {}), container.get("resources", {})
    if not policy.privileged:
        yield from (f"securityContext.{key}" for key in _privileges(context))
        if not {*context.get("capabilities", {}).get("add", ())} <= {*policy.capabilities}:
            yield "securityContext.capabilities"
    if not policy.host_network and any(port.get("hostPort") for port in container.get("ports", ())):
        yield "ports, for a hostPort"
    if not policy.host_network and _names_a_host(msgspec.convert(container, Container)):
        yield "probes or lifecycle, for a host"
    if is_worker and (
        container.get("restartPolicy", "Never") != "Never" or container.get("restartPolicyRules")
    ):
        yield "restartPolicy"  # a gang restarts whole, or not at all
    # The worker's own are replaced by what the gateway placed.
    if not is_worker and any(
        map(is_gpu_resource, resources.get("requests", {}) | resources.get("limits", {}))
    ):
        yield "resources, for GPUs"


def _names_a_host(container: Container) -> bool:
    """Returns whether a probe or a hook names a host, which the kubelet would call past any NetworkPolicy."""
    probes = container.startup_probe, container.readiness_probe, container.liveness_probe
    hooks = container.lifecycle.post_start, container.lifecycle.pre_stop
    return any(handler.http_get.host or handler.tcp_socket.host for handler in (*probes, *hooks))


def _privileges(context: Json) -> Iterator[str]:
    yield from (key for key in _PRIVILEGED_IN_CONTEXT if context.get(key))
    if context.get("procMount", "Default") != "Default":
        yield "procMount"
    yield from (
        key
        for key in ("seccompProfile", "appArmorProfile")
        if context.get(key, {}).get("type") == "Unconfined"
    )


def _volume_violations(volume: Json, policy: TemplatePolicy) -> Iterator[str]:
    # Nothing below a listed folder: a job could leave a symlink there, which the kubelet would follow.
    allowed = map(PurePosixPath, policy.host_paths)
    if "hostPath" in volume and PurePosixPath(volume["hostPath"]["path"]) not in allowed:
        yield "hostPath"
    if not policy.privileged:
        yield from sorted(volume.keys() - _PLAIN_VOLUME_KEYS)
