"""Turns a workload's spec into the job that books its pods, or says why it cannot be honoured."""

import hashlib
from collections.abc import Iterator

import msgspec
from msgspec import Struct, field

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.front_door.objects import GATE, OPTIONS, Watched
from spanloom_schemas.errors import InputError, errors_under
from spanloom_schemas.parsing.documents import resolve_text
from spanloom_schemas.spec.job import MAX_WORKERS, Accelerator, Dimension, Model, Parallelism
from spanloom_schemas.spec.pod_template import is_gpu_resource, read_template
from spanloom_schemas.spec.region import JobClass
from spanloom_schemas.spec.workload_kinds import POD_GROUP_NAME, POD_GROUP_SIZE
from spanloom_schemas.spec.workload_pods import GPU_VENDORS, PodSetSpec, pod_sets_of, value_at
from spanloom_schemas.values import Amount, Document, Name, PositiveAmount, Priority

DEFAULT_GRACE_S = 60  # a job's, which a pod may always have

_MAX_OPTIONS = 4096  # characters
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"
_EXCLUSIVE_TOPOLOGY = ("alpha.jobset.sigs.k8s.io", "leaderworkerset.sigs.k8s.io")
_ELASTIC = (
    "spec.elasticPolicy",
    "spec.enableInTreeAutoscaling",
    "spec.rayClusterSpec.enableInTreeAutoscaling",
)
_IN_STAGES = (
    ("spec.startupPolicy.startupPolicyOrder", "InOrder"),
    ("spec.startupPolicy", "LeaderReady"),
    ("spec.launcherCreationPolicy", "WaitForWorkersReady"),
)


class Options(Document, frozen=True):
    """The keys of a job file that a workload may set. Its pods say the rest."""

    job_class: JobClass = field(default="batch", name="class")
    priority: Priority = 0
    preemptible: bool = True
    exclusive: bool = False
    accelerator: Accelerator = Accelerator()
    parallelism: Parallelism = Parallelism()
    model: Model | None = None
    within: Name | None = None
    groups_within: dict[Dimension, Name] = field(default_factory=dict)
    checkpoint_on_request: bool = False
    checkpoint_every_s: PositiveAmount | None = None
    checkpoint_grace_s: Amount | None = None
    time_limit_s: PositiveAmount | None = None


class Plan(Struct, frozen=True):
    pod_sets: list[PodSetSpec]
    workers: dict[str, range]  # of each pod set that is booked
    gpus: dict[str, int]  # of each pod, by pod set
    in_stages: bool  # some pods are made only once others run
    job: Json  # a job file, without its name and tenant
    digest: str

    @property
    def size(self) -> int:
        return sum(map(len, self.workers.values()))


def plan_of(top: Watched, source: Watched) -> Plan:
    """Returns the plan for the pods that `source` describes, on behalf of `top`. Raises InputError."""
    _check_owner(top, source)
    pod_sets = pod_sets_of(source.kind, source.tree)
    if not 0 < sum(pods.count for pods in pod_sets) <= MAX_WORKERS:
        raise InputError(f"a job must have from 1 to {MAX_WORKERS:,} pods", place="spec")
    gpus = {pods.name: _gpus_of(pods) for pods in pod_sets}
    if len(gpus) < len(pod_sets):
        raise InputError("two of its sets of pods have the same name; rename one", place="spec")
    booked = [pods for pods in pod_sets if gpus[pods.name] or _can_be_pinned(pods) or not any(gpus.values())]
    workers, size = {}, 0
    for pods in booked:
        workers[pods.name] = range(size, size := size + pods.count)
    job = _job(booked, gpus, _options(top))
    digest = hashlib.sha256(msgspec.json.encode(job, order="sorted")).hexdigest()[:12]
    return Plan(pod_sets, workers, gpus, _comes_in_stages(source), job, digest)


def grace_of(template: Json) -> int:
    grace_s = value_at(template, "spec.terminationGracePeriodSeconds")
    return grace_s if isinstance(grace_s, int) else 0


def _can_be_pinned(pods: PodSetSpec) -> bool:
    """Pods with no GPUs may have no gate, or select nodes that have no GPUs and so cannot be booked."""
    gates = value_at(pods.template, "spec.schedulingGates")
    selects = ("spec.nodeSelector", f"spec.affinity.nodeAffinity.{_REQUIRED}")
    is_gated = isinstance(gates, list) and {"name": GATE} in gates
    return is_gated and not any(value_at(pods.template, path) for path in selects)


def _check_owner(top: Watched, source: Watched) -> None:
    if _KUEUE_QUEUE in top.labels and top.kind.kind != "Pod":
        cause = "Kueue queues this, and two queues would fight over it: remove the label, or Spanloom's gate"
        raise InputError(cause, place=f"metadata.labels[{_KUEUE_QUEUE}]")
    if top.kind.kind == "Pod" and POD_GROUP_NAME in top.labels and POD_GROUP_SIZE not in top.annotations:
        raise InputError(
            "a group of pods must state its size in this annotation",
            place=f"metadata.annotations[{POD_GROUP_SIZE}]",
        )
    for path in _ELASTIC:
        if source.at(path):
            raise InputError(
                "a job is booked at one size, so it cannot scale itself; remove this key", place=path
            )
    for key in (f"{prefix}/exclusive-topology" for prefix in _EXCLUSIVE_TOPOLOGY):
        if key in source.annotations:
            cause = f"its pod affinity could contradict the chosen nodes: give `within` in {OPTIONS} instead"
            raise InputError(cause, place=f"metadata.annotations[{key}]")
    if top.kind.kind == "RayJob" and not top.at("spec.shutdownAfterJobFinishes"):
        raise InputError(
            "must be true, or the job cannot be suspended", place="spec.shutdownAfterJobFinishes"
        )


def _gpus_of(pods: PodSetSpec) -> int:
    resources = pods.resources()
    with errors_under(pods.place or "pod"):
        for rule in ("podAffinity", "podAntiAffinity"):
            if value_at(pods.template, f"spec.affinity.{rule}.{_REQUIRED}"):
                cause = (
                    f"it could contradict the chosen nodes: make it preferred, or give `within` in {OPTIONS}"
                )
                raise InputError(cause, place=f"spec.affinity.{rule}")
        others = [name for name in resources.requests if is_gpu_resource(name) and name not in GPU_VENDORS]
        if others or (value_at(pods.template, "spec.resourceClaims") and not resources.gpus):
            cause = f"cannot count the GPUs in {others[0] if others else 'resourceClaims'}"
            raise InputError(f"{cause}: ask for {' or '.join(GPU_VENDORS)}", place="spec")
    return resources.gpus


def _comes_in_stages(source: Watched) -> bool:
    jobs = source.at("spec.replicatedJobs")
    has_order = isinstance(jobs, list) and any(value_at(job, "dependsOn") for job in jobs)
    return has_order or any(source.at(path) == value for path, value in _IN_STAGES)


def _options(top: Watched) -> Json:
    text = top.annotations.get(OPTIONS, "").strip()
    try:
        if len(text) > _MAX_OPTIONS:
            raise InputError(f"is over {_MAX_OPTIONS:,} characters")
        options: Json = resolve_text(text or "{}", Options, msgspec.to_builtins)
    except InputError as error:
        raise InputError(str(error), place=f"metadata.annotations[{OPTIONS}]") from None
    return options


def _job(booked: list[PodSetSpec], gpus: dict[str, int], options: Json) -> Json:
    vendors = {pods.resources().vendor for pods in booked if gpus[pods.name]} or {None}
    if len(vendors) > 1:
        raise InputError("a gang's GPUs are all of one model, but its pods name two vendors", place="spec")
    roles: list[Json] = [
        {"name": f"pods-{index}", "workers": pods.count, "template": _outline(pods)}
        for index, pods in enumerate(booked)
    ]
    if len({gpus[pods.name] for pods in booked}) > 1:
        roles = [
            role | {"gpus_per_worker": gpus[pods.name]} for role, pods in zip(roles, booked, strict=True)
        ]
    else:
        del roles[-1]["workers"]
    job = options | {
        "gpus": sum(gpus[pods.name] * pods.count for pods in booked),
        "workers": sum(pods.count for pods in booked),
        "accelerator": options.get("accelerator", {}) | {"vendor": vendors.pop()},
        "roles": roles,
    }
    if (grace_s := max(grace_of(pods.template) for pods in booked)) > DEFAULT_GRACE_S:
        job["checkpoint_grace_s"] = max(grace_s, job.get("checkpoint_grace_s", 0))
    return job


def _outline(pods: PodSetSpec) -> Json:
    """Returns what decides a pod's place, and its images. Its commands and variables stay out of the log."""
    spec = read_template({"spec": pods.template.get("spec")}).spec
    outline = _picked(spec, "nodeSelector", "resources", "overhead")
    if affinity := value_at(spec, "affinity.nodeAffinity"):
        outline["affinity"] = {"nodeAffinity": affinity}
    return {"spec": outline | dict(_containers(spec))}


def _containers(spec: Json) -> Iterator[tuple[str, list[Json]]]:
    for key in ("containers", "initContainers"):
        if containers := spec.get(key):
            yield key, [_picked(each, "name", "image", "resources", "restartPolicy") for each in containers]


def _picked(tree: Json, *keys: str) -> Json:
    return {key: tree[key] for key in keys if key in tree}
