"""Reads Kubeflow's TrainJob, whose pods are its runtime's with the trainer's keys laid over them."""

from typing import Annotated

from msgspec import Meta, field

from spanloom.manifests.kinds.batch_job import as_job
from spanloom.manifests.mpi import Implementation, Mpi, as_mpi
from spanloom.manifests.objects import Json, Model, Note, Object, PositiveSize, Size, decode
from spanloom.manifests.pod_sets import ROLE_INDEX, PodSet, Workload, with_identity, with_variables
from spanloom_schemas.errors import InputError, errors_under, quote
from spanloom_schemas.spec.workload_pods import PodSetSpec

RUNTIME_KINDS = ("ClusterTrainingRuntime", "TrainingRuntime")

_NODE, _LAUNCHER = "node", "launcher"
# Trainer installs these. Each has one node, and asks for no resources.
_STOCK = ("torch-distributed", "jax-distributed", "xgboost-distributed")
_STOCK_MPI = ("deepspeed-distributed", "mlx-distributed")


class _Container(Model, frozen=True):
    name: str = ""
    env: tuple[Json, ...] = ()


class _PodSpec(Model, frozen=True):
    containers: Annotated[tuple[Json, ...], Meta(min_length=1)]


class _Pod(Model, frozen=True):
    spec: _PodSpec


class _JobSpec(Model, frozen=True):
    template: Json
    backoff_limit: Size = 6


class _Job(Model, frozen=True):
    spec: _JobSpec


class _ReplicatedJob(Model, frozen=True):
    name: str
    template: _Job


class _JobSetSpec(Model, frozen=True):
    replicated_jobs: tuple[_ReplicatedJob, ...]


class _JobSet(Model, frozen=True):
    spec: _JobSetSpec


class _Processes(Model, frozen=True):
    num_proc_per_node: PositiveSize | str | None = None


class _MpiPolicy(_Processes, frozen=True):
    mpi_implementation: Implementation = "OpenMPI"
    ssh_auth_mount_path: str = "/root/.ssh"
    run_launcher_as_node: bool = False


class _Policy(Model, frozen=True):
    num_nodes: PositiveSize = 1
    torch: _Processes = _Processes()
    mpi: _MpiPolicy | None = None


class _RuntimeSpec(Model, frozen=True):
    template: _JobSet
    ml_policy: _Policy = _Policy()

    @property
    def jobs(self) -> dict[str, _JobSpec]:
        return {job.name: job.template.spec for job in self.template.spec.replicated_jobs}


class Runtime(Object, frozen=True):
    spec: _RuntimeSpec


class _Reference(Model, frozen=True):
    name: str
    kind: str = RUNTIME_KINDS[0]
    api_group: str = ""


class _Trainer(_Processes, frozen=True):
    image: str | None = None
    command: tuple[str, ...] | None = None
    args: tuple[str, ...] | None = None
    env: tuple[Json, ...] = ()
    num_nodes: PositiveSize | None = None
    resources_per_node: Json | None = None


class _Spec(Model, frozen=True):
    runtime_ref: _Reference
    trainer: _Trainer = field(default_factory=_Trainer)
    active_deadline_seconds: PositiveSize | None = None
    suspend: bool = False


class TrainJob(Object, frozen=True):
    spec: _Spec

    def with_runtime(self, runtimes: list[Runtime], notes: list[Note]) -> "Training":
        wanted = self.spec.runtime_ref
        for runtime in runtimes:
            if (runtime.kind, runtime.metadata.name) == (wanted.kind, wanted.name):
                return Training(self.spec, runtime.spec)
        return Training(self.spec, _assumed_runtime(self.spec, notes))


class Training(Model, frozen=True):
    """A TrainJob together with its runtime."""

    spec: _Spec
    runtime: _RuntimeSpec

    def pod_sets(self, notes: list[Note]) -> list[PodSetSpec]:
        trainer, jobs, mpi = self.spec.trainer, self.runtime.jobs, self.runtime.ml_policy.mpi
        nodes = trainer.num_nodes or self.runtime.ml_policy.num_nodes
        counts = {_LAUNCHER: 1, _NODE: nodes - mpi.run_launcher_as_node} if mpi else {_NODE: nodes}
        if missing := counts.keys() - jobs.keys():
            raise InputError(
                f"its runtime has no replicated job {quote(min(missing))}", place="spec.runtimeRef"
            )
        notes.extend(
            Note("spec.runtimeRef", f"its job {name} is not run") for name in jobs if name not in counts
        )
        found = []
        for name, count in counts.items():
            keys: Json = {}
            if name == _NODE or (mpi and mpi.run_launcher_as_node):
                keys["resources"] = trainer.resources_per_node
            if name == _LAUNCHER or not mpi:
                keys |= {"command": trainer.command, "args": trainer.args}
            with errors_under("spec.runtimeRef"):
                template = _overlaid(jobs[name].template, keys | {"image": trainer.image}, trainer.env)
            found.append(PodSetSpec(name, count, None, 0, "spec.trainer", template))
        return [pods for pods in found if pods.count]

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        spec, policy = self.spec, self.runtime.ml_policy
        retries = self.runtime.jobs[pod_sets[0].name].backoff_limit
        settings = {"retries": retries, "time_limit_s": spec.active_deadline_seconds}
        processes = str(spec.trainer.num_proc_per_node or (policy.mpi or policy.torch).num_proc_per_node)
        first, *others = (_label_pods(pods, name) for pods in pod_sets)
        if not (mpi := policy.mpi):
            # Otherwise it is `auto` or `gpu`, and the edge's own value is one process for each GPU.
            variables = {"PET_NPROC_PER_NODE": processes} if processes.isdecimal() else {}
            nodes = with_variables(first, variables, override=True)
            return Workload([nodes], f"{name}-{_NODE}-0-0", settings, spec.suspend)
        # Trainer takes the runtime's default of one process to mean one for each GPU.
        stated = int(processes[:9]) if processes.isdecimal() else 1
        slots = stated if stated > 1 else max(pod_sets[-1].needs.gpus, 1)
        own_host = f"{name}-{_LAUNCHER}-0-0.{name}" if mpi.run_launcher_as_node else None
        hosts = Mpi(
            mpi.mpi_implementation, slots, mpi.ssh_auth_mount_path, f"{name}-{_NODE}-0-%d.{name}", own_host
        )
        pod_sets = as_mpi(hosts, first, next(iter(others), None), notes)
        return Workload(pod_sets, None, settings, spec.suspend, ends_with=(_LAUNCHER,))


def _assumed_runtime(spec: _Spec, notes: list[Note]) -> _RuntimeSpec:
    wanted, trainer = spec.runtime_ref, spec.trainer
    fetch = f"add the output of `kubectl get {wanted.kind} {wanted.name} -o yaml` to the file"
    is_stock = wanted.name in (*_STOCK, *_STOCK_MPI)
    if not is_stock and (trainer.num_nodes is None or trainer.resources_per_node is None):
        raise InputError(f"the job's size depends on its runtime; {fetch}", place="spec.runtimeRef")
    if not (wanted.name == _STOCK[0] and trainer.image):
        notes.append(Note("spec.runtimeRef", f"the pods have only what `trainer` gives them; {fetch}"))
    job = _Job(_JobSpec({"spec": {"containers": [{"name": _NODE}]}}))
    mpi = _MpiPolicy(run_launcher_as_node=True) if wanted.name in _STOCK_MPI else None
    jobs = tuple(_ReplicatedJob(name, job) for name in ((_LAUNCHER, _NODE) if mpi else (_NODE,)))
    return _RuntimeSpec(_JobSet(_JobSetSpec(jobs)), _Policy(mpi=mpi))


def _overlaid(template: Json, keys: Json, env: tuple[Json, ...]) -> Json:
    """Returns the template with keys and variables set in its container `node`, or else in its first."""
    containers = list(decode(template, _Pod).spec.containers)
    at = next((index for index, each in enumerate(containers) if each.get("name") == _NODE), 0)
    replaced = [variable.get("name") for variable in env]
    kept = [
        variable
        for variable in decode(containers[at], _Container).env
        if variable.get("name") not in replaced
    ]
    stated = {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items() if value}
    containers[at] = containers[at] | stated | {"env": [*kept, *env]}
    return template | {"spec": template["spec"] | {"containers": containers}}


def _label_pods(pods: PodSet, name: str) -> PodSet:
    labels = {"jobset.sigs.k8s.io/jobset-name": name, "jobset.sigs.k8s.io/replicatedjob-name": pods.name}
    return as_job(with_identity(pods, labels, {}, subdomain=name), f"{name}-{pods.name}-0", ROLE_INDEX)
