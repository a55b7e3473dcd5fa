"""Builds a worker's gated pod, and its claim."""

import math
import zlib
from functools import partial

import msgspec
from msgspec import Struct

from spanloom_edge.backends.kubernetes import env, peers
from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.pods import identity
from spanloom_edge.backends.kubernetes.pods.devices import (
    Node,
    claim_requests,
    claimed_nics,
    is_advisory,
    plugin_resources,
)
from spanloom_edge.backends.kubernetes.pods.identity import Identity, PodSet
from spanloom_edge.backends.kubernetes.pods.template import Template, Term, is_gpu_resource, read_template
from spanloom_edge.core.environment import role_variables, template_of, worker_variables
from spanloom_schemas.log.gang import Devices, Rendezvous
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE
from spanloom_schemas.spec.job import MASTER_ADDRESS
from spanloom_schemas.values import to_milli
from spanloom_schemas.wire.assignments import Gang, Part, Program

_CLAIM = "spanloom-devices"
_PORTS = 1024
# Process 1 ignores a signal that it has no handler for, and a shell runs its handlers only in `wait`.
_IDLE = ("sh", "-c", "trap 'exit 143' TERM; sleep 2147483647 & wait")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class BuildContext(Struct, frozen=True):
    """What all the pods of a part share."""

    part: Part
    hold: PodSet
    checkpoint_url: str
    config: EdgeConfig


class Manifests(Struct, frozen=True):
    pod: Json
    claim: Json | None  # named as the pod is
    peers: Json | None  # a headless Service, which comes with the part's first pod


def build_pod(blueprint: BuildContext, row: int, node: Node) -> Manifests:
    gang, hold = blueprint.part.gang, blueprint.hold
    worker, devices = gang.placed.workers[row], devices_of(gang, row)
    name, requests = hold.pod_name(worker), claim_requests(node, devices)
    template = read_template(template_of(gang.program, worker))
    container = _container(blueprint, template, row, node, has_claim=bool(requests))
    labels = {
        identity.MANAGER_LABEL: identity.MANAGER,
        identity.JOB_LABEL: hold.attempt.job,
        identity.WORKER_LABEL: str(worker),
    }
    who = Identity(hold, worker, container["name"], devices.gpus)
    annotations = {identity.IDENTITY: msgspec.json.encode(who).decode()}
    spec = _spec(blueprint, template, row, container)
    claim = None
    if requests:
        spec["resourceClaims"] = [{"name": _CLAIM, "resourceClaimName": name}]
        metadata = {"name": name, "labels": labels, "annotations": annotations}
        claim = {"metadata": metadata, "spec": {"devices": {"requests": requests}}}
    metadata = {
        "name": name,
        "labels": template.labels | labels,
        "annotations": template.annotations | annotations,
    }
    pod = {"metadata": metadata, "spec": spec}
    if not (variables := role_variables(blueprint.part, worker)):
        return Manifests(pod, claim, None)
    pod = peers.named(pod, variables, f"{hold.namespace}.svc.{blueprint.config.cluster_domain}")
    return Manifests(pod, claim, None if row else peers.headless_service(pod))


def release_patch(rendezvous: Rendezvous | None) -> Json:
    """Lifts only the edge's own gate. A container's variables are read from the annotations as it starts."""
    # Nobody applies to these pods, so the server is spared tracking their fields through every later write.
    metadata: Json = {"managedFields": [{}]}
    if rendezvous:
        meet = {identity.MASTER_ADDR: rendezvous.address, identity.MASTER_PORT: str(rendezvous.port)}
        metadata["annotations"] = meet
    return {"metadata": metadata, "spec": {"schedulingGates": [{"$patch": "delete", "name": identity.GATE}]}}


def has_to_meet(part: Part) -> bool:
    return part.gang.program is not None and part.gang.workers > 1


def host_rendezvous(blueprint: BuildContext, first_node: Node) -> Rendezvous | None:
    """On the host's network, worker 0's address is known before its pod has started."""
    part = blueprint.part
    spec = read_template(template_of(part.gang.program, 0)).spec
    if part.gang.placed.workers[0] == 0 and spec.get("hostNetwork") and first_node.address:
        return Rendezvous(first_node.address, rendezvous_port(part, blueprint.config.rendezvous_port))
    return None


def rendezvous_port(part: Part, first_port: int) -> int:
    """For the part with worker 0. Gangs on the host's network share a node's ports, but never a GPU."""
    if gpus := devices_of(part.gang, 0).gpus:
        return first_port + gpus[0]
    spread = zlib.crc32(msgspec.json.encode(part.attempt)) % (_PORTS - MAX_GPUS_PER_NODE)
    return first_port + MAX_GPUS_PER_NODE + spread


def devices_of(gang: Gang, row: int) -> Devices:
    return gang.devices[gang.placed.devices[row]]


def _spec(blueprint: BuildContext, template: Template, row: int, container: Json) -> Json:
    gang, written = blueprint.part.gang, template.spec
    defaults = {
        "automountServiceAccountToken": bool(written.get("serviceAccountName")),
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(gang.grace_s),
    }
    volumes = [
        {"name": name, "persistentVolumeClaim": {"claimName": claim}}
        for claim, name in _volumes(gang).items()
    ]
    tolerations = msgspec.to_builtins(blueprint.config.discovery.tolerations)
    helper = partial(_helper, _role_variables(blueprint, row))
    ours = {
        "containers": [container, *map(helper, written.get("containers", ())[1:])],
        "initContainers": list(map(helper, written.get("initContainers", ()))),
        "restartPolicy": "Never",  # a gang restarts whole, or not at all
        "schedulingGates": [{"name": identity.GATE}],
        "affinity": _affinity(template, gang.placed.nodes[row]),
        "tolerations": [*written.get("tolerations", ()), *tolerations],
        "volumes": [*written.get("volumes", ()), *volumes],
    }
    return defaults | written | ours


def _helper(ours: env.Sources, container: Json) -> Json:
    """A sidecar or an init container."""
    return container | {"env": env.laid_over(ours, container.get("env", ()), has_gpus=False)}


def _affinity(template: Template, node: str) -> Json:
    """Not `nodeName`, which would pass kube-scheduler by, and with it the allocation of claims."""
    pin = {"key": "metadata.name", "operator": "In", "values": [node]}
    written = template.shape.affinity.node_affinity.required.node_selector_terms or (Term(),)
    terms = [term | {"matchFields": [*term["matchFields"], pin]} for term in msgspec.to_builtins(written)]
    affinity: Json = template.spec.get("affinity", {})
    return affinity | {
        "nodeAffinity": affinity.get("nodeAffinity", {}) | {_REQUIRED: {"nodeSelectorTerms": terms}}
    }


def _volumes(gang: Gang) -> dict[str, str]:
    """A volume's name for each claim. The kubelet cannot mount one claim as two volumes of a pod."""
    return {claim: f"spanloom-storage-{i}" for i, claim in enumerate(dict.fromkeys(gang.mounts.values()))}


def _container(blueprint: BuildContext, template: Template, row: int, node: Node, has_claim: bool) -> Json:
    gang = blueprint.part.gang
    program = gang.program or Program(image=blueprint.config.holder_image, command=_IDLE)
    written: Json = next(iter(template.spec.get("containers", ())), {})
    container: Json = {"name": "worker"} | written
    if program.image:
        container["image"] = program.image
    if program.command:
        container |= {"command": list(map(env.literal, program.command)), "args": []}
    volumes = _volumes(gang)
    mounts = [{"name": volumes[claim], "mountPath": path} for path, claim in gang.mounts.items()]
    container["volumeMounts"] = [*written.get("volumeMounts", ()), *mounts]
    container["resources"] = _resources(
        written.get("resources", {}), _booked(gang, template), gang, node, devices_of(gang, row)
    )
    if has_claim:
        container["resources"]["claims"] = [{"name": _CLAIM}]
    variables = _variables(blueprint, row, node)
    if program.roles:  # written for a controller, which would not have overridden them
        own = {str(variable.get("name")) for variable in written.get("env", ())}
        variables = {
            name: v for name, v in variables.items() if name.startswith("SPANLOOM_") or name not in own
        }
    ours = {name: env.source(value) for name, value in program.env.items()} | variables
    return container | {"env": env.laid_over(ours, written.get("env", ()), bool(devices_of(gang, row).gpus))}


def _booked(gang: Gang, template: Template) -> Json:
    """`per_worker` as requests. With roles it is the most that any whole pod needs, so their own stand."""
    booked = {}
    if gang.per_worker.cpus:
        booked["cpu"] = f"{to_milli(gang.per_worker.cpus)}m"
    if gang.per_worker.memory_gib:
        booked["memory"] = str(math.floor(gang.per_worker.memory_gib * 2**30))
    if not (gang.program and gang.program.roles):
        return booked
    containers = (*template.shape.containers, *template.shape.init_containers)
    stated = {name for each in containers for name in each.resources.requests | each.resources.limits}
    return {name: amount for name, amount in booked.items() if name not in stated}


def _resources(written: Json, booked: Json, gang: Gang, node: Node, devices: Devices) -> Json:
    requests, limits = (
        {name: amount for name, amount in written.get(kind, {}).items() if not is_gpu_resource(name)}
        for kind in ("requests", "limits")
    )
    needs_rdma = gang.workers > 1 or gang.per_worker.rdma_gbps > 0
    for name, count in plugin_resources(node, devices, needs_rdma).items():
        limits.setdefault(name, str(count))
    return {"requests": requests | booked, "limits": limits}


def _variables(blueprint: BuildContext, row: int, node: Node) -> env.Sources:
    part, devices = blueprint.part, devices_of(blueprint.part.gang, row)
    plain = worker_variables(part, row, node.profile.vendor, blueprint.checkpoint_url)
    # A container sees only the GPUs that it was given, numbered from zero.
    untrue = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}
    if is_advisory(node, devices):
        untrue |= {"NCCL_IB_HCA", "SPANLOOM_CPUS"}
    if node.access.nic_claims and len(claimed_nics(node, devices)) < len(devices.nics):
        untrue.add("NCCL_IB_HCA")
    variables = {name: env.source(value) for name, value in plain.items() if name not in untrue}
    address, port = _rendezvous(blueprint, row)
    meet = {"MASTER_ADDR": address, "PET_MASTER_ADDR": address, "MASTER_PORT": port, "PET_MASTER_PORT": port}
    return variables | meet | _role_variables(blueprint, row)


def _role_variables(blueprint: BuildContext, row: int) -> env.Sources:
    plain = role_variables(blueprint.part, blueprint.part.gang.placed.workers[row])
    if not plain:
        return {}
    address, _ = _rendezvous(blueprint, row)
    return {name: env.source(value) for name, value in plain.items()} | {MASTER_ADDRESS: address}


def _rendezvous(blueprint: BuildContext, row: int) -> tuple[Json, Json]:
    """Where a container reads worker 0's address and port."""
    part = blueprint.part
    if part.gang.placed.workers[row] == 0:
        return env.field("status.podIP"), env.source(
            str(rendezvous_port(part, blueprint.config.rendezvous_port))
        )
    address, port = (f"metadata.annotations['{key}']" for key in (identity.MASTER_ADDR, identity.MASTER_PORT))
    return env.field(address), env.field(port)
