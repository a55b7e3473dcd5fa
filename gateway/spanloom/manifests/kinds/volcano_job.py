"""Reads Volcano's Job, and gives its pods what its controller and its plugins would."""

import re

from msgspec import field

from spanloom.manifests.mpi import NO_KEY, with_ssh_keys
from spanloom.manifests.objects import Json, Model, Note, Object, Size
from spanloom.manifests.pod_sets import (
    FIRST_WORKER,
    ROLE_INDEX,
    WORKER,
    PodSet,
    Workload,
    with_identity,
    with_variables,
    with_volume,
)
from spanloom_schemas.errors import InputError, key_path, quote

_PLUGINS = ("env", "svc", "ssh", "mpi", "pytorch")
_MAX_LISTED = 1024  # every pod gets every host's name


class _Policy(Model, frozen=True):
    action: str = ""
    event: str = ""
    events: tuple[str, ...] = ()

    @property
    def completes_job(self) -> bool:
        return self.action == "CompleteJob" and "TaskCompleted" in (self.event, *self.events)

    @property
    def restarts(self) -> bool:
        return self.action.startswith("Restart")


class _Task(Model, frozen=True):
    template: Json
    name: str = ""
    replicas: Size = 0
    policies: tuple[_Policy, ...] = ()


class _Spec(Model, frozen=True):
    tasks: tuple[_Task, ...]
    min_available: Size | None = None
    queue: str = "default"
    max_retry: Size = 3
    policies: tuple[_Policy, ...] = ()
    plugins: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def argument(self, plugin: str, option: str, default: str) -> str:
        found = re.search(rf"--{option}[= ]+(\S+)", " ".join(self.plugins.get(plugin, ())))
        return found[1] if found else default


class VolcanoJob(Object, frozen=True):
    spec: _Spec

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        spec, total = self.spec, sum(pods.count for pods in pod_sets)
        if spec.min_available and spec.min_available < total:
            notes.append(Note("spec.minAvailable", f"all {total} pods start together"))
        notes.extend(
            Note(key_path("spec.plugins", plugin), "this plugin's variables and commands are not supplied")
            for plugin in spec.plugins
            if plugin not in _PLUGINS
        )
        pod_sets = [_label_pods(pods, name) for pods in pod_sets]
        if "pytorch" in spec.plugins:
            pod_sets = _with_pytorch(spec, pod_sets)
        elif spec.plugins.keys() - {"env", "ssh"}:  # each of the others brings `svc` with it
            pod_sets = _with_hosts(spec, name, pod_sets)
        if spec.plugins.keys() & {"ssh", "mpi"}:
            notes.append(Note("spec.plugins", NO_KEY))
            pod_sets = [with_ssh_keys(pods, "/root/.ssh") for pods in pod_sets]
        policies = [*spec.policies, *(policy for task in spec.tasks for policy in task.policies)]
        restarts = any(policy.restarts for policy in policies) or any(
            pods.template["spec"].get("restartPolicy") == "OnFailure" for pods in pod_sets
        )
        if len(pod_sets) > 1 and any(policy.completes_job for policy in spec.policies):
            instead = "the job ends with all its tasks, or with those that have this policy themselves"
            notes.append(Note("spec.policies", instead))
        return Workload(
            pod_sets,
            f"{name}-{pod_sets[0].name}-0",
            {"retries": spec.max_retry if restarts else 0},
            ends_with=tuple(task.name for task in spec.tasks if any(p.completes_job for p in task.policies)),
            queue=None if spec.queue == "default" else spec.queue,
        )


def _label_pods(pods: PodSet, job: str) -> PodSet:
    labels = {"job-name": job, "task-spec": pods.name, "task-index": ROLE_INDEX}
    labels = {f"volcano.sh/{key}": value for key, value in labels.items()}
    pods = with_identity(pods, labels, labels, hostname=f"{job}-{pods.name}-{ROLE_INDEX}", subdomain=job)
    return with_variables(pods, dict.fromkeys(("VC_TASK_INDEX", "VK_TASK_INDEX"), ROLE_INDEX), override=False)


def _with_pytorch(spec: _Spec, pod_sets: list[PodSet]) -> list[PodSet]:
    master, worker = (spec.argument("pytorch", role, role) for role in ("master", "worker"))
    if master not in (pods.name for pods in pod_sets):
        raise InputError(
            f"no task with pods is called {quote(master)}; "
            "rename the master's task, or give the plugin --master",
            place="spec.plugins.pytorch",
        )
    variables = {
        "MASTER_ADDR": FIRST_WORKER,
        "MASTER_PORT": spec.argument("pytorch", "port", "23456"),
        "WORLD_SIZE": str(sum(pods.count for pods in pod_sets if pods.name in (master, worker))),
        "RANK": WORKER,
    }
    ranked = sorted(pod_sets, key=lambda pods: (pods.name != master, pods.name != worker))
    return [with_variables(pods, variables, override=True) for pods in ranked]


def _with_hosts(spec: _Spec, job: str, pod_sets: list[PodSet]) -> list[PodSet]:
    """Lists each task's hosts in variables, and in files under /etc/volcano."""
    if sum(pods.count for pods in pod_sets) > _MAX_LISTED or len(pod_sets) ** 2 > _MAX_LISTED:
        raise InputError(
            f"hosts are listed for up to {_MAX_LISTED:,} pods in 32 tasks; "
            "keep only the plugins env, ssh and pytorch",
            place="spec.plugins",
        )
    variables, annotations, items = dict[str, str](), {}, []
    for pods in pod_sets:
        task, hosts = pods.name.replace("-", "_"), [f"{job}-{pods.name}-{i}.{job}" for i in range(pods.count)]
        variables |= {f"VC_{task.upper()}_HOSTS": ",".join(hosts), f"VC_{task.upper()}_NUM": str(pods.count)}
        if "mpi" in spec.plugins and pods.name == spec.argument("mpi", "worker", "worker"):
            variables["MPI_HOST"] = ",".join(hosts)
        annotations[key := f"volcano.sh/{task}.host"] = "\n".join(hosts)
        items.append({"path": f"{task}.host", "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}})
    volume = {"name": "volcano-hosts", "downwardAPI": {"items": items}}
    named = (
        with_variables(with_identity(pods, {}, annotations), variables, override=False) for pods in pod_sets
    )
    return [with_volume(pods, volume, "/etc/volcano") for pods in named]
