"""Reads a RayCluster or a RayJob, and gives its pods the `ray start` commands that KubeRay would."""

import json
import math
import shlex

from msgspec import field

from spanloom.manifests.objects import Json, Model, Note, Object, PositiveSize, Size, decode, plain_tree
from spanloom.manifests.pod_sets import (
    FIRST_WORKER,
    PodSet,
    Workload,
    with_identity,
    with_variables,
    with_worker,
    worker_of,
)
from spanloom.manifests.resources import Container
from spanloom_schemas.errors import InputError, check_distinct
from spanloom_schemas.parsing.documents import parse_documents
from spanloom_schemas.spec.quantity import parse_quantity
from spanloom_schemas.values import Token

_Parameters = dict[str, str | bool | int | float]

_OWN_COMMAND = "ray.io/overwrite-container-cmd"
_BOOLEANS_WITH_VALUES = ("log-color", "include-dashboard")
_OPEN_FILES = 'ulimit -n "${RAY_START_ULIMIT_OPEN_FILES:-65536}" 2>/dev/null'
_AWAIT_NODES = """import ray, sys, time
ray.init(logging_level="error")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)"""
_AWAIT = f"python3 -c {shlex.quote(_AWAIT_NODES)}"
# Nodes that start at once on one machine race for a socket's name. Only a pod has the kubelet's variable.
_IN_TURN = f'[ -n "${{KUBERNETES_SERVICE_HOST-}}" ] || {_AWAIT} $SPANLOOM_WORKER'


class _Head(Model, frozen=True):
    template: Json
    ray_start_params: _Parameters = field(default_factory=dict)


class _Group(_Head, frozen=True, kw_only=True):
    group_name: Token
    replicas: Size = 0
    min_replicas: Size = 0
    max_replicas: Size | None = None
    num_of_hosts: Size = 1
    suspend: bool = False


class _Cluster(Model, frozen=True):
    head_group_spec: _Head
    worker_group_specs: tuple[_Group, ...] = ()
    ray_version: str | float = ""
    suspend: bool = False


class _JobSpec(Model, frozen=True):
    ray_cluster_spec: _Cluster
    entrypoint: str = ""
    runtime_env_yaml: str = field(default="", name="runtimeEnvYAML")
    job_id: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    entrypoint_num_cpus: float | None = None
    entrypoint_num_gpus: float | None = None
    entrypoint_resources: str | None = None
    backoff_limit: Size = 0
    active_deadline_seconds: PositiveSize | None = None
    suspend: bool = False


class RayCluster(Object, frozen=True):
    spec: _Cluster

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        return Workload(_nodes(self.spec, "spec", name, pod_sets, None), None, {}, self.spec.suspend)


class RayJob(Object, frozen=True):
    spec: _JobSpec

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        spec = self.spec
        if not spec.entrypoint.strip():
            notes.append(Note("spec", "with no entrypoint, its cluster runs until it is cancelled"))
        submit = _submission(spec, sum(pods.count for pods in pod_sets)) if spec.entrypoint.strip() else None
        nodes = _nodes(spec.ray_cluster_spec, "spec.rayClusterSpec", name, pod_sets, submit)
        settings = {"retries": spec.backoff_limit, "time_limit_s": spec.active_deadline_seconds}
        return Workload(nodes, None, settings, spec.suspend, ends_with=(nodes[0].name,))


def _nodes(
    cluster: _Cluster, place: str, name: str, pod_sets: list[PodSet], submit: str | None
) -> list[PodSet]:
    """Returns the head and the workers. The head runs `submit` once it has started, if there is one."""
    names = [group.group_name for group in cluster.worker_group_specs]
    check_distinct("name", names, place + ".workerGroupSpecs[{}].groupName")
    written = {group.group_name: group.ray_start_params for group in cluster.worker_group_specs}
    head, *groups = pod_sets
    own = cluster.head_group_spec.ray_start_params
    port = str(own.get("port", 6379))
    address = f"{FIRST_WORKER}:{port}"
    # A plain process has the machine's network, where KubeRay's 0.0.0.0 would let anyone submit jobs.
    parameters: _Parameters = {"head": True, "dashboard-host": FIRST_WORKER, **own, "block": submit is None}
    nodes = [_node(head, parameters, "", submit)]
    wait = f"until ray health-check --address {address} >/dev/null 2>&1; do sleep 1; done; {_IN_TURN}; "
    nodes += (
        _node(pods, {"address": address, **written[pods.name], "block": True}, wait, None) for pods in groups
    )
    variables = {"RAY_ADDRESS": address, "RAY_PORT": port, "RAY_CLUSTER_NAME": name}
    variables |= dict.fromkeys(("RAY_IP", "FQ_RAY_IP"), FIRST_WORKER)
    labels = {"ray.io/cluster": name, "ray.io/is-ray-node": "yes"}
    return [
        with_identity(
            with_variables(pods, variables, override=False),
            labels | {"ray.io/group": pods.name, "ray.io/node-type": "worker" if index else "head"},
            {},
        )
        for index, pods in enumerate(nodes)
    ]


def _node(pods: PodSet, parameters: _Parameters, before: str, after: str | None) -> PodSet:
    container = decode(worker_of(pods), Container)
    start = " ".join(
        ("ray start", *filter(None, map(_option, (_capacity(container, pods) | parameters).items())))
    )
    own = " ".join((*container.command, *container.args))
    pods = with_variables(pods, {"KUBERAY_GEN_RAY_START_CMD": start}, override=True)
    if pods.written.metadata.annotations.get(_OWN_COMMAND, "").lower() == "true" or "ray start" in own:
        if not container.command:
            raise InputError("a container that starts Ray itself needs a `command`", place=pods.worker_place)
        # Such a command blocks, so it goes in the background if there is something to submit.
        steps = f'"$@" & {after}' if after else f'{before}exec "$@"'
        return with_worker(pods, command=["/bin/bash", "-c", steps, "ray", *container.command])
    steps = " && ".join(filter(None, (own, start, after and f"{{ {after}; }}")))
    return with_worker(pods, command=["/bin/bash", "-c"], args=[f"{_OPEN_FILES}; {before}{steps}"])


def _capacity(container: Container, pods: PodSet) -> _Parameters:
    limits = container.resources.limits
    cpus = parse_quantity((container.resources.requests | limits).get("cpu", 0))
    amounts = {"num-cpus": math.ceil(cpus), "memory": int(parse_quantity(limits.get("memory", 0)))}
    return {key: amount for key, amount in amounts.items() if amount} | {"num-gpus": pods.needs.gpus}


def _option(parameter: tuple[str, object]) -> str:
    """Returns an option of `ray start`. As in KubeRay, the shell reads the value, with its own quotes."""
    key, value = parameter
    if (truth := str(value).lower()) not in ("true", "false"):
        return f"--{key}={value}"
    if key in _BOOLEANS_WITH_VALUES:
        return f"--{key}={truth}"
    return f"--{key}" if truth == "true" else ""


def _submission(spec: _JobSpec, nodes: int) -> str:
    """Returns the commands that wait for the whole cluster, and then run the entrypoint to its end."""
    head = spec.ray_cluster_spec.head_group_spec.ray_start_params
    host = head.get("dashboard-host", FIRST_WORKER)
    address = f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{head.get('dashboard-port', 8265)}"
    options = {
        "runtime-env-json": spec.runtime_env_yaml.strip() and json.dumps(_runtime_env(spec.runtime_env_yaml)),
        "metadata-json": spec.metadata and json.dumps(spec.metadata),
        "submission-id": spec.job_id,
        "entrypoint-num-cpus": spec.entrypoint_num_cpus,
        "entrypoint-num-gpus": spec.entrypoint_num_gpus,
        "entrypoint-resources": spec.entrypoint_resources,
    }
    words = [f"--{key}={shlex.quote(str(value))}" for key, value in options.items() if value]
    submit = " ".join((f"RAY_ADDRESS={address} ray job submit", *words, "--", spec.entrypoint.strip()))
    wait = f"until {_AWAIT} {nodes}; do sleep 1; done"
    return f"{wait}; eval {shlex.quote(submit)}"


def _runtime_env(text: str) -> object:
    try:
        return plain_tree(parse_documents(text, "")[0].tree)
    except InputError as error:
        raise InputError(str(error), place="spec.runtimeEnvYAML") from None
