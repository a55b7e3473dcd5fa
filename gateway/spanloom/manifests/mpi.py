"""Gives an MPI launcher and its workers what an operator would: a hostfile, sshd and its keys."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from spanloom.manifests.objects import Json, Note
from spanloom.manifests.pod_sets import PodSet, script, with_variables, with_volume, with_worker, worker_of

Implementation = Literal["OpenMPI", "Intel", "MPICH"]

_SECRET = "mpi-ssh"
NO_KEY = f"no SSH key is made; on Kubernetes the pods mount the Secret {_SECRET}, which you create once"
_FOLDER = "/etc/mpi"
_HOSTFILE = f"{_FOLDER}/hostfile"
_SSHD = ["/usr/sbin/sshd", "-De"]
# Every namespace's key is its own, and the pods' host keys are new each time.
_SSH_OPTIONS = "-o ConnectionAttempts=600 -o StrictHostKeyChecking=no"
_KEY_FILES = {"id_rsa": "ssh-privatekey", "id_rsa.pub": "ssh-publickey", "authorized_keys": "ssh-publickey"}
# It is empty in a plain process, which is how the script tells that from a pod.
_POD_NAME = {"name": "MPI_POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}


class Mpi(Struct, frozen=True):
    implementation: Implementation
    slots: int
    ssh_path: str
    worker_host: str  # with `%d` for its index
    launcher_host: str | None  # given: the launcher runs ranks too

    def line(self, host: str) -> str:
        return f"{host} slots={self.slots}" if self.implementation == "OpenMPI" else f"{host}:{self.slots}"


def as_mpi(mpi: Mpi, launcher: PodSet, workers: PodSet | None, notes: list[Note]) -> list[PodSet]:
    """Returns the launcher and then the workers, ready to run."""
    own_line = mpi.line(mpi.launcher_host) if mpi.launcher_host else ""
    hosts = [mpi.line(mpi.worker_host), str(workers.count if workers else 0), own_line]
    launcher = with_volume(launcher, {"name": "mpi-job-config", "emptyDir": {}}, _FOLDER)
    launcher = with_variables(launcher, _launcher_variables(mpi), override=False)
    if workers is None:
        return [_started(launcher, "launcher", hosts)]
    notes.append(Note("spec", NO_KEY))
    if not (worker_of(workers).get("command") or worker_of(workers).get("args")):
        workers = with_worker(workers, command=_SSHD)
    roles = {"launcher": launcher, "worker": workers}
    return [_started(with_ssh_keys(pods, mpi.ssh_path), role, hosts) for role, pods in roles.items()]


def _launcher_variables(mpi: Mpi) -> dict[str, str]:
    if mpi.implementation == "MPICH":
        return {"HYDRA_HOST_FILE": _HOSTFILE, "HYDRA_LAUNCH_EXTRA_ARGS": _SSH_OPTIONS}
    if mpi.implementation == "Intel":
        return {
            "I_MPI_HYDRA_HOST_FILE": _HOSTFILE,
            "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": _SSH_OPTIONS,
            "I_MPI_PERHOST": str(mpi.slots),
        }
    return {
        "OMPI_MCA_orte_default_hostfile": _HOSTFILE,
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_orte_set_default_slots": str(mpi.slots),
        "OMPI_MCA_plm_rsh_args": _SSH_OPTIONS,
    }


def with_ssh_keys(pods: PodSet, path: str) -> PodSet:
    items = [{"key": key, "path": file} for file, key in _KEY_FILES.items()]
    # The files belong to root, so any other user must be able to read them.
    mode = {"defaultMode": 0o600} if path == "/root/.ssh" else {}
    return with_volume(
        pods, {"name": "ssh-auth", "secret": {"secretName": _SECRET, "items": items} | mode}, path
    )


def _started(pods: PodSet, role: str, hosts: list[str]) -> PodSet:
    """Puts the script before the command. If only the image knows that, an init container runs the script."""
    pods = with_variables(pods, {"K_MPI_JOB_ROLE": role}, override=True)
    worker, start = worker_of(pods), ["/bin/sh", "-c", script("mpi.sh"), "mpi", role, *hosts]
    if worker.get("command"):
        return with_worker(pods, command=[*start, *worker["command"]], env=[*worker["env"], _POD_NAME])
    if role == "worker":
        return pods
    shared: Json = {key: worker[key] for key in ("image", "securityContext", "volumeMounts") if key in worker}
    first = {"name": "mpi-hostfile", "command": [*start, "true"], "env": [_POD_NAME]} | shared
    spec = pods.template["spec"]
    spec = spec | {"initContainers": [first, *spec.get("initContainers", ())]}
    return replace(pods, template=pods.template | {"spec": spec})
