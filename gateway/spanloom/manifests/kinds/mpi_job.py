"""Reads Kubeflow's MPIJob. The launcher is worker 0, and its exit ends the job."""

from spanloom.manifests.kubeflow import ReplicaSpec, RunPolicy, check_replica_types, with_replica_identity
from spanloom.manifests.mpi import Implementation, Mpi, as_mpi
from spanloom.manifests.objects import Model, Note, Object, PositiveSize
from spanloom.manifests.pod_sets import WORKER, PodSet, Workload, with_identity
from spanloom_schemas.errors import InputError

_SPECS = "spec.mpiReplicaSpecs"
_RETRIES = 6  # the launcher is a Job


class _Spec(Model, frozen=True):
    mpi_replica_specs: dict[str, ReplicaSpec]
    slots_per_worker: PositiveSize = 1
    run_launcher_as_worker: bool = False
    ssh_auth_mount_path: str = "/root/.ssh"
    mpi_implementation: Implementation = "OpenMPI"
    run_policy: RunPolicy = RunPolicy()


class MPIJob(Object, frozen=True):
    spec: _Spec

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        spec, policy = self.spec, self.spec.run_policy
        check_replica_types(spec.mpi_replica_specs, _SPECS, "launcher", "worker")
        if pod_sets[0].name != "launcher":
            raise InputError("the key 'Launcher' is missing", place=_SPECS)
        if not self.api_version.endswith("/v2beta1"):
            instead = "as in v2beta1, the launcher uses ssh and not `kubectl exec`, so the image needs sshd"
            notes.append(Note("apiVersion", instead))
        labels = {"operator-name": "mpi-operator"} | (
            {"replica-index": WORKER} if spec.run_launcher_as_worker else {}
        )
        launcher, *workers = (
            with_replica_identity(pods, name, labels | {"job-role": pods.name}) for pods in pod_sets
        )
        launcher = with_identity(launcher, {}, {}, hostname=f"{name}-launcher")
        mpi = Mpi(
            spec.mpi_implementation,
            spec.slots_per_worker,
            spec.ssh_auth_mount_path,
            f"{name}-worker-%d.{name}",
            f"{name}-launcher.{name}" if spec.run_launcher_as_worker or not workers else None,
        )
        retries = _RETRIES if policy.backoff_limit is None else policy.backoff_limit
        settings = {"retries": retries, "time_limit_s": policy.active_deadline_seconds}
        pod_sets = as_mpi(mpi, launcher, next(iter(workers), None), notes)
        return Workload(pod_sets, None, settings, policy.suspend, ends_with=("launcher",))
