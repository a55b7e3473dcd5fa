"""Builds a worker's pod, with its scheduling gate and the objects that go with it."""

import math
from functools import partial

import msgspec
from msgspec import Struct

from spanloom_edge.backends.kubernetes.client.objects import Json, Namespace
from spanloom_edge.backends.kubernetes.pods import identity, nvlink
from spanloom_edge.backends.kubernetes.pods.devices import (
    Node,
    claim_requests,
    has_rdma,
    plugin_resources,
)
from spanloom_edge.backends.kubernetes.pods.env import escape_dollars, with_sidecar_env, worker_env
from spanloom_edge.backends.kubernetes.pods.identity import Identity
from spanloom_edge.backends.kubernetes.pods.inputs import BuildContext, devices_of
from spanloom_edge.core.environment import fill, role_variables, template_of
from spanloom_edge.core.reconcile.parts import cut_off_after_s
from spanloom_schemas.log.gang import Devices, Rendezvous
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.spec.pod_template import (
    Template,
    Term,
    as_per_worker,
    as_requests,
    is_gpu_resource,
    read_template,
)
from spanloom_schemas.spec.quantity import Amounts, amounts
from spanloom_schemas.wire.assignments import Gang, Program

DEVICE_CLAIM = "spanloom-devices"
_SHM_VOLUME, _SHM_PATH = "spanloom-shm", "/dev/shm"
_IDLE = ("sleep", "2147483647")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_SUBDOMAIN_LABEL = f"{identity.PREFIX}subdomain"
# Without these, an autoscaler would evict workers to save a node.
_NOT_DISRUPTED = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


class Manifests(Struct, frozen=True):
    pod: Json
    claim: Json | None  # named as the pod is
    peers: Json | None  # a headless Service, which comes with the part's first pod
    compute_domain: Json | None = None  # likewise
    pod_without_share: Json | None = None  # for a namespace whose limits or quota refuse `pod`


def build_pod(shared: BuildContext, row: int, node: Node) -> Manifests:
    """Returns the manifests of the worker in `row` of the part's placement, pinned to `node`."""
    gang, pod_set = shared.part.gang, shared.pod_set
    worker, devices = gang.placed.workers[row], devices_of(gang, row)
    name, requests = pod_set.pod_name(worker), claim_requests(node, devices)
    template = read_template(template_of(gang.program, worker))
    claims = [{"name": DEVICE_CLAIM, "resourceClaimName": name}] if requests else []
    if node.name in shared.nvlink_nodes:
        claims.append(nvlink.channel_claim(pod_set))
    container = _container(shared, template, row, node, claims)
    labels = {
        identity.MANAGER_LABEL: identity.MANAGER,
        identity.JOB_LABEL: pod_set.attempt.job,
        identity.POD_SET_LABEL: pod_set.prefix,
        identity.WORKER_LABEL: str(worker),
    }
    worker_identity = Identity(pod_set, worker, container["name"], devices.gpus)
    annotations = {identity.IDENTITY: msgspec.json.encode(worker_identity).decode()}
    spec = _spec(shared, template, row, container)
    if claims:
        spec["resourceClaims"] = [*spec.get("resourceClaims", ()), *claims]
    claim = None
    if requests:
        named = {"name": name, "labels": labels, "annotations": annotations}
        claim = {"metadata": named, "spec": {"devices": {"requests": requests}}}
    metadata: Json = {
        "name": name,
        "labels": template.labels | labels,
        "annotations": _NOT_DISRUPTED | template.annotations | annotations,
        "ownerReferences": [_controller(shared)],
    }
    pod = {"metadata": metadata, "spec": spec}
    domain = None if row else nvlink.compute_domain(pod_set, len(shared.nvlink_nodes))
    if not (variables := role_variables(shared.part, worker)):
        return Manifests(pod, claim, None, domain)
    pod = _with_dns_names(pod, variables, f"{pod_set.namespace}.svc.{shared.config.cluster_domain}")
    return Manifests(pod, claim, None if row else _headless_service(pod), domain)


def release_patch(rendezvous: Rendezvous | None) -> Json:
    """Returns the patch that lifts the edge's gate, and annotates the pod with worker 0's address."""
    # Nobody applies to these pods, so the server is spared tracking their fields through every later write.
    metadata: Json = {"managedFields": [{}]}
    if rendezvous:
        rendezvous_fields = {
            identity.MASTER_ADDR: rendezvous.address,
            identity.MASTER_PORT: str(rendezvous.port),
        }
        metadata["annotations"] = rendezvous_fields
    return {"metadata": metadata, "spec": {"schedulingGates": [{"$patch": "delete", "name": identity.GATE}]}}


def quantities(requests: Amounts) -> dict[str, str]:
    """Returns CPUs and memory as Kubernetes writes them."""
    return {name: f"{n}m" if name == "cpu" else str(n // 1000) for name, n in requests.items()}


def _controller(shared: BuildContext) -> Json:
    """`kubectl drain` refuses a pod with no controller. Only its namespace is sure to outlive it."""
    owner = {"name": shared.pod_set.namespace, "uid": shared.namespace.metadata.uid}
    return {"apiVersion": "v1", "kind": "Namespace", "controller": True} | owner


def _needs_shm(gang: Gang, template: Template) -> bool:
    """A container's own is 64 MiB, too little for NCCL and for PyTorch's data loaders."""
    paths = (*gang.mounts, *(mount.get("mountPath") for mount in template.shape.worker.volume_mounts))
    return not (template.spec.get("hostIPC") or _SHM_PATH in (str(path).rstrip("/") for path in paths))


def _spec(shared: BuildContext, template: Template, row: int, container: Json) -> Json:
    gang, written = shared.part.gang, template.spec
    defaults = {
        "automountServiceAccountToken": bool(written.get("serviceAccountName")),
        "enableServiceLinks": False,
        # Or the command would be process 1, which ignores a SIGTERM that it has no handler for.
        "shareProcessNamespace": not written.get("hostPID"),
        "dnsPolicy": "ClusterFirstWithHostNet" if written.get("hostNetwork") else "ClusterFirst",
    }
    volumes: list[Json] = [
        {"name": name, "persistentVolumeClaim": {"claimName": claim}}
        for claim, name in _volumes(gang).items()
    ]
    if _needs_shm(gang, template):
        volumes.append({"name": _SHM_VOLUME, "emptyDir": {"medium": "Memory"}})
    tolerations = msgspec.to_builtins(shared.config.discovery.tolerated)
    sidecar = partial(with_sidecar_env, shared, row)
    overrides = {
        "containers": [container, *map(sidecar, written.get("containers", ())[1:])],
        "initContainers": list(map(sidecar, written.get("initContainers", ()))),
        "restartPolicy": "Never",  # a gang restarts whole, or not at all
        "terminationGracePeriodSeconds": max(
            math.ceil(min(gang.grace_s, cut_off_after_s(gang.lost_after_s))), 1
        ),
        "schedulingGates": [{"name": identity.GATE}],
        "affinity": _affinity(template, gang.placed.nodes[row]),
        "tolerations": [*written.get("tolerations", ()), *tolerations],
        "volumes": [*written.get("volumes", ()), *volumes],
    }
    return defaults | written | overrides


def _affinity(template: Template, node: str) -> Json:
    """Pins the pod to its node. `nodeName` would bypass kube-scheduler, which allocates the claims."""
    pin = {"key": "metadata.name", "operator": "In", "values": [node]}
    written = template.shape.affinity.node_affinity.required.node_selector_terms or (Term(),)
    terms = [term | {"matchFields": [*term["matchFields"], pin]} for term in msgspec.to_builtins(written)]
    affinity: Json = template.spec.get("affinity", {})
    return affinity | {
        "nodeAffinity": affinity.get("nodeAffinity", {}) | {_REQUIRED: {"nodeSelectorTerms": terms}}
    }


def _volumes(gang: Gang) -> dict[str, str]:
    """Names one volume for each storage claim, since the kubelet cannot mount a claim as two volumes."""
    return {claim: f"spanloom-storage-{i}" for i, claim in enumerate(dict.fromkeys(gang.mounts.values()))}


def _container(shared: BuildContext, template: Template, row: int, node: Node, claims: list[Json]) -> Json:
    gang = shared.part.gang
    program = gang.program or Program(image=shared.config.holder_image, command=_IDLE)
    written: Json = next(iter(template.spec.get("containers", ())), {})
    container: Json = {"name": "worker"} | written
    if program.image:
        container["image"] = program.image
    if program.command:
        container |= {"command": list(map(escape_dollars, program.command)), "args": []}
    volumes = _volumes(gang)
    mounts = [{"name": volumes[claim], "mountPath": path} for path, claim in gang.mounts.items()]
    if _needs_shm(gang, template):
        mounts.append({"name": _SHM_VOLUME, "mountPath": _SHM_PATH})
    container["volumeMounts"] = [*written.get("volumeMounts", ()), *mounts]
    devices, booked = devices_of(gang, row), _booked_requests(gang, gang.placed.workers[row], template)
    container["resources"] = _resources(written.get("resources", {}), booked, gang, node, devices)
    if used := [*template.shape.worker.resources.claims, *({"name": claim["name"]} for claim in claims)]:
        container["resources"]["claims"] = used
    if has_rdma(node, devices, _needs_rdma(gang)) and may_lock_memory(shared.config, shared.namespace):
        container["securityContext"] = _with_ipc_lock(written.get("securityContext", {}))
    return container | {"env": worker_env(shared, program, template, row, node)}


def may_lock_memory(config: EdgeConfig, namespace: Namespace) -> bool:
    """Returns whether workers get IPC_LOCK, with which RDMA pins their memory."""
    is_allowed = config.templates.privileged or "IPC_LOCK" in config.templates.capabilities
    return is_allowed and not namespace.forbids_capabilities


def _with_ipc_lock(context: Json) -> Json:
    capabilities = context.get("capabilities", {})
    added = list(dict.fromkeys((*capabilities.get("add", ()), "IPC_LOCK")))
    return context | {"capabilities": capabilities | {"add": added}}


def _needs_rdma(gang: Gang) -> bool:
    return gang.workers > 1 or gang.per_worker_of(0).rdma_gbps > 0


def _booked_requests(gang: Gang, worker: int, template: Template) -> Json:
    """Returns the requests of the worker's container that bring its pod up to `per_worker`."""
    shape, booked = template.shape, as_requests(gang.per_worker_of(worker))
    own, limits = shape.worker.resources.requested, amounts(shape.worker.resources.limits)
    as_written, left = (
        as_requests(as_per_worker(shape.requested(own))),
        booked - shape.requested_beside_worker(),
    )
    # Among equal workers with roles, `per_worker` is only the largest role's.
    has_roles = bool(gang.program and gang.program.roles and not gang.worker_sets)
    names = (name for name in left if as_written[name] != booked[name] and not (has_roles and name in own))
    return quantities(Amounts({name: min(left[name], limits.get(name, left[name])) for name in names}))


def _resources(written: Json, booked: Json, gang: Gang, node: Node, devices: Devices) -> Json:
    requests, limits = (
        {name: amount for name, amount in written.get(kind, {}).items() if not is_gpu_resource(name)}
        for kind in ("requests", "limits")
    )
    for name, count in plugin_resources(node, devices, _needs_rdma(gang)).items():
        limits.setdefault(name, str(count))
    return {"requests": requests | booked, "limits": limits}


def _with_dns_names(pod: Json, variables: dict[str, str], search_domain: str) -> Json:
    """Returns the pod with role variables expanded in its metadata and DNS names, and its search domain."""
    metadata, spec = pod["metadata"], pod["spec"]
    labels, annotations = (fill(metadata[kind], variables) for kind in ("labels", "annotations"))
    spec = spec | fill({key: spec[key] for key in ("hostname", "subdomain") if key in spec}, variables)
    if subdomain := spec.get("subdomain"):
        labels[_SUBDOMAIN_LABEL] = subdomain
        # So that a bare host name resolves too, with no Service for each pod.
        dns = spec.get("dnsConfig", {})
        spec["dnsConfig"] = dns | {"searches": [*dns.get("searches", ()), f"{subdomain}.{search_domain}"]}
    return {"metadata": metadata | {"labels": labels, "annotations": annotations}, "spec": spec}


def _headless_service(pod: Json) -> Json | None:
    """Returns the Service that gives the pod's subdomain its DNS records, if it has a subdomain."""
    subdomain = pod["metadata"]["labels"].get(_SUBDOMAIN_LABEL)
    if subdomain is None:
        return None
    selector = {_SUBDOMAIN_LABEL: subdomain}
    return {
        "metadata": {"name": subdomain, "labels": selector | {identity.MANAGER_LABEL: identity.MANAGER}},
        # Workers must find each other before they can become ready.
        "spec": {"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": True},
    }
