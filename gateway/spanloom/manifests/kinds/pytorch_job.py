"""Reads Kubeflow's PyTorchJob, and gives its pods the labels and variables that the operator would."""

import re

from spanloom.manifests.kubeflow import ReplicaSpec, RunPolicy, check_replica_types, with_replica_identity
from spanloom.manifests.objects import Json, Model, Note, Object, PositiveSize, Size, decode
from spanloom.manifests.pod_sets import (
    FIRST_WORKER,
    WORKER,
    PodSet,
    Workload,
    commands_and_values,
    with_variables,
)
from spanloom_schemas.errors import count, errors_under

_SPECS = "spec.pytorchReplicaSpecs"
_ROLES = ("master", "worker")
_PORT_NAME, _DEFAULT_PORT = "pytorchjob-port", 23456
_RETRIES = 6  # as a Job has by default
_FIXED_NODES = re.compile(r"--nnodes[= ]+\d+(?![\d:])")


class _Setting(Model, frozen=True):
    key: str
    value: str


class _ElasticPolicy(Model, frozen=True):
    min_replicas: PositiveSize | None = None
    max_replicas: PositiveSize | None = None
    max_restarts: Size | None = None
    n_proc_per_node: PositiveSize | None = None
    rdzv_backend: str | None = None
    rdzv_host: str = FIRST_WORKER
    rdzv_port: PositiveSize | None = None
    rdzv_id: str | None = None
    rdzv_conf: tuple[_Setting, ...] = ()

    @property
    def backend(self) -> str:
        """The operator's default is c10d. Each run has a fixed size, so the static one serves as well."""
        return self.rdzv_backend or ("static" if self.rdzv_host == FIRST_WORKER else "c10d")


class _Spec(Model, frozen=True):
    pytorch_replica_specs: dict[str, ReplicaSpec]
    nproc_per_node: str | int | None = None
    elastic_policy: _ElasticPolicy | None = None
    run_policy: RunPolicy = RunPolicy()


class _Port(Model, frozen=True):
    container_port: PositiveSize
    name: str = ""


class _Listener(Model, frozen=True):
    ports: tuple[_Port, ...] = ()


class PyTorchJob(Object, frozen=True):
    spec: _Spec

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        spec, policy = self.spec, self.spec.run_policy
        check_replica_types(spec.pytorch_replica_specs, _SPECS, *_ROLES)
        settings: Json = {"retries": _retries(spec, notes), "time_limit_s": policy.active_deadline_seconds}
        if spec.elastic_policy:
            settings["min_gpus"] = _min_gpus(spec.elastic_policy, pod_sets, notes)
        variables = _variables(spec, pod_sets, is_fixed=not settings.get("min_gpus"))
        first = pod_sets[0].name
        named = [with_variables(_label_pods(pods, name), variables, override=True) for pods in pod_sets]
        # The operator ends it with its master, but a job with such a role could not span clusters.
        return Workload(named, f"{name}-{first}-0", settings, policy.suspend)


def _label_pods(pods: PodSet, job: str) -> PodSet:
    labels = {"operator-name": "pytorchjob-controller"}
    if pods.name == "master":
        labels["job-role"] = "master"
    return with_replica_identity(pods, job, labels)


def _variables(spec: _Spec, pod_sets: list[PodSet], is_fixed: bool) -> dict[str, str]:
    """Returns the operator's variables. The edge sets PET_NNODES and PET_NODE_RANK for each run."""
    elastic, port = spec.elastic_policy, _port(pod_sets[0])
    processes = spec.nproc_per_node or (elastic and elastic.n_proc_per_node) or None
    # Some versions of the operator set PYTHONUNBUFFERED to 0 and mean on, but Python 3 reads 0 as off.
    variables: dict[str, object] = {"PYTHONUNBUFFERED": "1", "PET_NPROC_PER_NODE": processes}
    if pod_sets[0].name == "master":
        variables |= dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), FIRST_WORKER) | {"RANK": WORKER}
        variables |= dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), port)
        per_pod = int(text) if re.fullmatch(r"[0-9]{1,9}", text := str(spec.nproc_per_node)) else 1
        variables["WORLD_SIZE"] = sum(pods.count for pods in pod_sets) * per_pod if is_fixed else None
    if len({pods.needs.gpus > 0 for pods in pod_sets}) > 1:  # the edge would count only those with GPUs
        variables |= {"PET_NNODES": sum(pods.count for pods in pod_sets), "PET_NODE_RANK": WORKER}
    if elastic:
        variables |= {
            "PET_RDZV_ENDPOINT": f"{elastic.rdzv_host}:{elastic.rdzv_port or _port(pod_sets[-1])}",
            "PET_RDZV_BACKEND": elastic.backend,
            "PET_RDZV_ID": elastic.rdzv_id,
            "PET_RDZV_CONF": ",".join(f"{setting.key}={setting.value}" for setting in elastic.rdzv_conf)
            or None,
            "PET_MAX_RESTARTS": elastic.max_restarts,
        }
    return {name: str(value) for name, value in variables.items() if value is not None}


def _port(pods: PodSet) -> int:
    with errors_under(pods.worker_place):
        ports = decode(pods.template["spec"]["containers"][0], _Listener).ports
    return next((port.container_port for port in ports if port.name == _PORT_NAME), _DEFAULT_PORT)


def _retries(spec: _Spec, notes: list[Note]) -> int:
    if all(role.restart_policy == "Never" for role in spec.pytorch_replica_specs.values()):
        return 0
    if spec.run_policy.backoff_limit is None:
        instead = f"its pods would restart without end, but the gang restarts up to {_RETRIES} times"
        notes.append(Note(_SPECS, f"{instead}; runPolicy.backoffLimit sets that"))
        return _RETRIES
    return spec.run_policy.backoff_limit


def _min_gpus(elastic: _ElasticPolicy, pod_sets: list[PodSet], notes: list[Note]) -> int | None:
    workers, gpus_per_pod = pod_sets[-1].count, max(pods.needs.gpus for pods in pod_sets)
    if (elastic.max_replicas or 0) > workers:
        notes.append(
            Note(
                "spec.elasticPolicy.maxReplicas", f"the job grows to its {count(workers, 'replica')} at most"
            )
        )
    if elastic.min_replicas is None or elastic.min_replicas >= workers:
        return None
    if not gpus_per_pod:
        instead = "only a job with GPUs can shrink"
    elif len({pods.needs.gpus for pods in pod_sets}) > 1:
        instead = "only a job whose pods have equal GPUs can shrink"
    elif any(
        _FIXED_NODES.search(text) for pods in pod_sets for text in commands_and_values(pods.template["spec"])
    ):
        instead = "the command fixes --nnodes, so the job keeps its size"
    else:
        return (elastic.min_replicas + len(pod_sets) - 1) * gpus_per_pod
    notes.append(Note("spec.elasticPolicy.minReplicas", instead))
    return None
