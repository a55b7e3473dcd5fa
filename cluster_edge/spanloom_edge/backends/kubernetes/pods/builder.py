"""Builds a worker's pod, with its scheduling gate and the objects that go with it."""

import math
import zlib
from collections.abc import Iterable
from functools import partial

import msgspec
from msgspec import Struct, field

from spanloom_edge.backends.kubernetes.client.objects import Json, Namespace
from spanloom_edge.backends.kubernetes.pods import identity, nvlink
from spanloom_edge.backends.kubernetes.pods.devices import (
    VISIBLE_GPUS,
    Node,
    claim_requests,
    claimed_nics,
    has_rdma,
    is_advisory,
    plugin_resources,
)
from spanloom_edge.backends.kubernetes.pods.identity import Identity, PodSet
from spanloom_edge.core.environment import fill, role_variables, template_of, worker_variables
from spanloom_edge.core.reconcile.parts import cut_off_after_s
from spanloom_schemas.log.gang import Devices, Rendezvous
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE
from spanloom_schemas.spec.job import MASTER_ADDRESS, SecretRef
from spanloom_schemas.spec.pod_template import (
    Template,
    Term,
    as_per_worker,
    as_requests,
    is_gpu_resource,
    read_template,
)
from spanloom_schemas.spec.quantity import Amounts, amounts
from spanloom_schemas.wire.assignments import Gang, Part, Program

DEVICE_CLAIM = "spanloom-devices"
_SHM_VOLUME, _SHM_PATH = "spanloom-shm", "/dev/shm"
_PORTS = 1024
_IDLE = ("sleep", "2147483647")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_SUBDOMAIN_LABEL = f"{identity.PREFIX}subdomain"
# Without these, an autoscaler would evict workers to save a node.
_NOT_DISRUPTED = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
_RENDEZVOUS_TIMEOUTS = ("timeout", "join_timeout", "read_timeout")  # torchrun's: static, then c10d

EnvSources = dict[str, Json]  # by name: a variable's `value` or `valueFrom`


class BuildContext(Struct, frozen=True):
    """The inputs that all the pods of a part share."""

    part: Part
    pod_set: PodSet
    checkpoint_url: str
    config: EdgeConfig
    namespace: Namespace = field(default_factory=Namespace)
    nvlink_nodes: frozenset[str] = frozenset()  # those whose workers claim an IMEX channel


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


def needs_rendezvous(part: Part) -> bool:
    return part.gang.program is not None and part.gang.workers > 1


def host_rendezvous(shared: BuildContext, first_node: Node) -> Rendezvous | None:
    """Returns worker 0's address if it is known before the pod starts, as it is on the host's network."""
    part = shared.part
    spec = read_template(template_of(part.gang.program, 0)).spec
    if part.gang.placed.workers[0] == 0 and spec.get("hostNetwork") and first_node.address:
        return Rendezvous(first_node.address, rendezvous_port(part, shared.config.rendezvous_port))
    return None


def rendezvous_port(part: Part, first_port: int) -> int:
    """Returns worker 0's port. It follows from the first GPU, so gangs on a host's network never clash."""
    if gpus := devices_of(part.gang, 0).gpus:
        return first_port + gpus[0]
    spread = zlib.crc32(msgspec.json.encode(part.attempt)) % (_PORTS - MAX_GPUS_PER_NODE)
    return first_port + MAX_GPUS_PER_NODE + spread


def devices_of(gang: Gang, row: int) -> Devices:
    return gang.devices[gang.placed.devices[row]]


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
    sidecar = partial(_sidecar, _role_variables(shared, row))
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


def _sidecar(overrides: EnvSources, container: Json) -> Json:
    """Returns a sidecar or an init container with the role's variables, and no GPUs."""
    return container | {"env": _container_env(overrides, container.get("env", ()), uses_plugin=False)}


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
        container |= {"command": list(map(_escape_dollars, program.command)), "args": []}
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
    variables = _variables(shared, template, row, node)
    if program.roles:  # written for a controller, which would not have overridden them
        declared = {str(variable.get("name")) for variable in written.get("env", ())}
        variables = {
            name: v for name, v in variables.items() if name.startswith("SPANLOOM_") or name not in declared
        }
    overrides = {name: env_value(value) for name, value in program.env.items()} | variables
    overrides = _default_variables(shared, template, node) | overrides
    env = _container_env(overrides, written.get("env", ()), bool(devices.gpus and not node.access.gpu_claims))
    return container | {"env": _with_rendezvous_timeouts(env, gang.start_timeout_s)}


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


def _default_variables(shared: BuildContext, template: Template, node: Node) -> EnvSources:
    """Returns the variables that the job or its template may set otherwise."""
    # Under c10d, torchrun would announce the pod's name, which resolves nowhere else.
    defaults = {"PET_LOCAL_ADDR": env_field_ref("status.podIP"), "PET_RDZV_CONF": env_value("")}
    if node.access.nvlink_clique and not (template.shape.resource_claims or node.name in shared.nvlink_nodes):
        defaults["NCCL_MNNVL_ENABLE"] = env_value("0")  # with no channel, NCCL would fail to start
    declared = {str(variable.get("name")) for variable in template.shape.worker.env}
    return {name: source for name, source in defaults.items() if name not in declared}


def _with_rendezvous_timeouts(env: list[Json], timeout_s: float) -> list[Json]:
    """Lets torchrun wait for its peers as long as they may take to start. Of two values it takes the last."""
    timeouts = [f"{key}={math.ceil(timeout_s)}" for key in _RENDEZVOUS_TIMEOUTS]
    return [
        variable | {"value": ",".join((*timeouts, str(variable["value"]))).rstrip(",")}
        if variable.get("name") == "PET_RDZV_CONF" and "value" in variable
        else variable
        for variable in env
    ]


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


def _variables(shared: BuildContext, template: Template, row: int, node: Node) -> EnvSources:
    part, devices = shared.part, devices_of(shared.part.gang, row)
    plain = worker_variables(part, row, node.profile.vendor, shared.checkpoint_url)
    # A container sees only the GPUs that it was given, numbered from zero.
    omitted = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}
    if is_advisory(node, devices):
        omitted |= {"NCCL_IB_HCA", "SPANLOOM_CPUS"}
    if not _may_name_nics(template, node, devices):
        omitted.add("NCCL_IB_HCA")
    variables = {name: env_value(value) for name, value in plain.items() if name not in omitted}
    address, port = _rendezvous(shared, row)
    rendezvous_fields = {
        "MASTER_ADDR": address,
        "PET_MASTER_ADDR": address,
        "MASTER_PORT": port,
        "PET_MASTER_PORT": port,
    }
    return variables | rendezvous_fields | _role_variables(shared, row)


def _may_name_nics(template: Template, node: Node, devices: Devices) -> bool:
    """Returns whether the template leaves `NCCL_IB_HCA` unset, and the pod is sure to see the host's names.

    A device plugin may give it other NICs, or virtual functions, and NCCL would quietly fall back to sockets.
    """
    written: Json = next(iter(template.spec.get("containers", ())), {})
    if any(variable.get("name") == "NCCL_IB_HCA" for variable in written.get("env", ())):
        return False
    if node.access.nic_claims:
        return len(claimed_nics(node, devices)) == len(devices.nics)
    return bool(template.spec.get("hostNetwork") and written.get("securityContext", {}).get("privileged"))


def _role_variables(shared: BuildContext, row: int) -> EnvSources:
    plain = role_variables(shared.part, shared.part.gang.placed.workers[row])
    if not plain:
        return {}
    address, _ = _rendezvous(shared, row)
    return {name: env_value(value) for name, value in plain.items()} | {MASTER_ADDRESS: address}


def _rendezvous(shared: BuildContext, row: int) -> tuple[Json, Json]:
    """Returns the `env` sources of worker 0's address and port."""
    part = shared.part
    if part.gang.placed.workers[row] == 0:
        port_number = rendezvous_port(part, shared.config.rendezvous_port)
        return env_field_ref("status.podIP"), env_value(str(port_number))
    address, port = (f"metadata.annotations['{key}']" for key in (identity.MASTER_ADDR, identity.MASTER_PORT))
    return env_field_ref(address), env_field_ref(port)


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


def merge_env(overrides: EnvSources, written: Iterable[Json]) -> list[Json]:
    """Returns an `env` list with the overrides first, so that the template can refer to them as `$(NAME)`."""
    kept = (variable for variable in written if str(variable.get("name")) not in overrides)
    return [*({"name": name} | source for name, source in overrides.items()), *kept]


def _container_env(overrides: EnvSources, written: Iterable[Json], uses_plugin: bool) -> list[Json]:
    """Returns an `env` that names no GPUs. Only a device plugin's own value is left to take effect."""
    allowed = [variable for variable in merge_env(overrides, written) if variable.get("name") != VISIBLE_GPUS]
    return allowed if uses_plugin else [*allowed, {"name": VISIBLE_GPUS, "value": "void"}]


def env_value(value: str | SecretRef) -> Json:
    if isinstance(value, SecretRef):
        return {"valueFrom": {"secretKeyRef": {"name": value.secret, "key": value.key}}}
    return {"value": _escape_dollars(value)}


def env_field_ref(path: str) -> Json:
    return {"valueFrom": {"fieldRef": {"fieldPath": path}}}


def _escape_dollars(text: str) -> str:
    """Escapes text from the kubelet, which expands `$(NAME)` and halves `$$`."""
    return text.replace("$", "$$")
