"""Reads the Kubernetes objects of one file. Each workload becomes a job, and other objects get a warning."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from spanloom.manifests import claims
from spanloom.manifests.convert import entry_of
from spanloom.manifests.job_file import Entry, JobFile
from spanloom.manifests.kinds import pod_group
from spanloom.manifests.kinds.batch_job import Job
from spanloom.manifests.kinds.deployment import Deployment
from spanloom.manifests.kinds.jobset import JobSet
from spanloom.manifests.kinds.leader_worker import LeaderWorkerSet
from spanloom.manifests.kinds.mpi_job import MPIJob
from spanloom.manifests.kinds.pytorch_job import PyTorchJob
from spanloom.manifests.kinds.ray import RayCluster, RayJob
from spanloom.manifests.kinds.train_job import RUNTIME_KINDS, Runtime, TrainJob
from spanloom.manifests.kinds.volcano_job import VolcanoJob
from spanloom.manifests.objects import (
    PLACEHOLDER,
    Json,
    Model,
    Note,
    Object,
    decode,
    placeholder_message,
    plain_tree,
    unread_keys,
)
from spanloom.manifests.pod_sets import JOB_ID, PodSet, Workload, read_pod_set
from spanloom_schemas.errors import InputError, errors_under, join_words
from spanloom_schemas.parsing.documents import RawDocument
from spanloom_schemas.spec.job import MAX_WORKERS
from spanloom_schemas.spec.workload_kinds import KINDS, POD_GROUP_NAME, WorkloadKind, find_kind
from spanloom_schemas.spec.workload_pods import PodSetSpec, gang_count, pod_sets_of, value_at

_Controller = (
    Job | JobSet | PyTorchJob | MPIJob | RayJob | RayCluster | LeaderWorkerSet | Deployment | VolcanoJob
)

# By API group and kind.
_CONTROLLERS: dict[tuple[str, str], type[_Controller | TrainJob]] = {
    ("batch", "Job"): Job,
    ("jobset.x-k8s.io", "JobSet"): JobSet,
    ("trainer.kubeflow.org", "TrainJob"): TrainJob,
    ("kubeflow.org", "PyTorchJob"): PyTorchJob,
    ("kubeflow.org", "MPIJob"): MPIJob,
    ("ray.io", "RayJob"): RayJob,
    ("ray.io", "RayCluster"): RayCluster,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): LeaderWorkerSet,
    ("apps", "Deployment"): Deployment,
    ("batch.volcano.sh", "Job"): VolcanoJob,
}
# Beside another workload these serve it, as etcd does a PyTorchJob, through a Service that is not made here.
_HELPERS = ("Deployment", "Pod")


class _List(Model, frozen=True):
    items: tuple[Json, ...] = ()


class Item(NamedTuple):
    """One object of a file."""

    document: RawDocument
    place: str  # in the document, if that is a list
    tree: Json
    head: Object

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        with self.document.locate_errors(), errors_under(self.place):
            yield

    def note(self, place: str, text: str) -> str:
        return str(self.document.error(text, f"{self.place}.{place}".strip(".")))

    def unmet(self, notes: list[Note]) -> list[str]:
        return [self.note(note.place, f"not honoured: {note.instead}") for note in dict.fromkeys(notes)]


class _Context(NamedTuple):
    """What a workload may refer to elsewhere in its file."""

    runtimes: list[Runtime]
    plain_claims: set[str]  # the claims and claim templates that hold no GPUs
    gpu_claims: claims.GpuTemplates


def read_manifests(documents: list[RawDocument], extra: Sequence[WorkloadKind] = ()) -> JobFile:
    items = objects_in(documents)
    trees = [item.tree for item in items]
    context = _Context(list(_runtimes(items)), claims.without_gpus(trees), claims.for_whole_gpus(trees))
    workloads: dict[int | str, tuple[WorkloadKind, list[Item]]] = {}
    others = []
    rows = [find_kind(item.head.api_version, item.head.kind, extra) for item in items]
    has_job = any(row and row.kind not in _HELPERS for row in rows)
    for index, (item, row) in enumerate(zip(items, rows, strict=True)):
        if row and not (has_job and row.kind in _HELPERS):
            group = item.head.metadata.labels.get(POD_GROUP_NAME) if row.kind == "Pod" else None
            workloads.setdefault(group or index, (row, []))[1].append(item)
        elif item.head.kind not in RUNTIME_KINDS:
            others.append(item)
    if not workloads:
        raise InputError(_describe_no_workload(items), source=documents[0].source)
    entries, notes = [], list[str]()
    for row, members in workloads.values():
        read = _read_pods if row.kind == "Pod" else _read_workload
        entries.append(read(row, members, context, notes))
    subdomains = {role.template["spec"].get("subdomain") for entry in entries for role in entry.spec.roles}
    for item in others:
        if item.head.kind == "ResourceClaimTemplate" and item.head.metadata.name in context.gpu_claims:
            continue
        if not (_is_headless(item) and item.head.metadata.name in subdomains):  # the edge makes that one
            name = f"{item.head.kind} {item.head.metadata.name or ''}".strip()
            notes += item.unmet([Note("kind", f"Spanloom does not create the {name}; use kubectl")])
    return JobFile(entries, notes)


def objects_in(documents: list[RawDocument]) -> list[Item]:
    return [item for document in documents for item in _objects(document)]


def _objects(document: RawDocument) -> Iterator[Item]:
    with document.locate_errors():
        tree = plain_tree(document.tree)
        trees = {"": tree}
        if isinstance(tree, dict) and str(tree.get("kind")).endswith("List"):  # as `kubectl get` gives
            trees = {f"items[{index}]": item for index, item in enumerate(decode(tree, _List).items)}
        for place, member in trees.items():
            with errors_under(place):
                # A Kustomization, for one, needs no metadata.
                head = decode({"metadata": {}} | member if isinstance(member, dict) else member, Object)
            yield Item(document, place, member, head)


def _runtimes(items: list[Item]) -> Iterator[Runtime]:
    for item in items:
        if item.head.kind in RUNTIME_KINDS:
            with item.locate_errors():
                yield decode(item.tree, Runtime)


def _read_workload(row: WorkloadKind, members: list[Item], context: _Context, warnings: list[str]) -> Entry:
    (item,) = members
    with item.locate_errors():
        name, notes = _name(item.head), list[Note]()
        # As the API server would, give each submission its own name in the cluster. Replicas share theirs.
        in_cluster = name if item.head.metadata.name or row.gangs else f"{name}-{JOB_ID}"
        entry = entry_of(item.head, name, _workload(row, item.tree, in_cluster, context, notes), notes)
    warnings += item.unmet(notes)
    return entry


def _workload(row: WorkloadKind, tree: Json, name: str, context: _Context, notes: list[Note]) -> Workload:
    controller = _CONTROLLERS.get((row.api_group, row.kind)) if row in KINDS else None
    if controller is None:
        return _as_written(row, tree, _read_pod_sets(pod_sets_of(row, tree), context, notes), notes)
    if controller is RayJob and value_at(tree, "spec.clusterSelector"):
        cause = "it has no pods of its own; send it to that cluster with `ray job submit`"
        raise InputError(cause, place="spec.clusterSelector")
    manifest = decode(tree, controller)
    notes.extend(unread_keys(tree, manifest))
    if isinstance(manifest, TrainJob):
        training = manifest.with_runtime(context.runtimes, notes)
        return training.workload(name, _read_pod_sets(training.pod_sets(notes), context, notes), notes)
    return manifest.workload(name, _read_pod_sets(pod_sets_of(row, tree), context, notes), notes)


def _as_written(row: WorkloadKind, tree: Json, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
    """Returns the workload of a kind that an operator has added, of which only its row is known."""
    notes.append(Note("kind", "the pods are made as written, with nothing that their controller would add"))
    gangs, suspended = gang_count(row, tree), bool(row.suspend and value_at(tree, row.suspend))
    settings = {"kind": "service", "replicas": gangs} if row.gangs else {}
    return Workload(
        pod_sets, None, settings, suspended, gangs, ends_with=(row.ends_with,) if row.ends_with else ()
    )


def _read_pods(row: WorkloadKind, members: list[Item], context: _Context, warnings: list[str]) -> Entry:
    pod_sets = []
    for item in members:
        notes = list[Note]()
        with item.locate_errors():
            found = pod_group.member(row, item.head, item.tree, len(members))
            pod_sets += _read_pod_sets([replace(found, name=_name(item.head))], context, notes)
        warnings += item.unmet(notes)
    first, notes = members[0], []
    with first.locate_errors():
        name = first.head.metadata.labels.get(POD_GROUP_NAME) or _name(first.head)
        entry = entry_of(pod_group.as_owner(first.head), name, pod_group.workload(pod_sets), notes)
    warnings += first.unmet(notes)
    return entry


def _read_pod_sets(found: list[PodSetSpec], context: _Context, notes: list[Note]) -> list[PodSet]:
    if not 0 < (total := sum(pods.count for pods in found)) <= MAX_WORKERS:
        cause = (
            f"it has {total:,} pods, and a gang has at most {MAX_WORKERS:,}" if total else "it has no pods"
        )
        raise InputError(cause, place="spec")
    pod_sets = [read_pod_set(claims.as_limits(pods, context.gpu_claims), notes) for pods in found]
    for pods in pod_sets:
        claims.check(pods, context.plain_claims)
    return pod_sets


def _name(head: Object) -> str:
    name = head.metadata.name or re.sub(r"(?<=.)-\Z", "", head.metadata.generate_name or "")
    if not name:
        raise InputError("the key 'name' is missing", place="metadata")
    if found := PLACEHOLDER.search(name):
        raise InputError(placeholder_message(found[0]), place="metadata.name")
    return name


def _describe_no_workload(items: list[Item]) -> str:
    held = list(dict.fromkeys(f"{item.head.kind} of {item.head.api_version}" for item in items))
    kinds = join_words(dict.fromkeys(row.kind for row in KINDS))
    return (
        f"it holds {join_words(held[:5] or ['nothing'], 'and')}, "
        f"and Spanloom runs a {kinds}; --kinds adds others"
    )


def _is_headless(item: Item) -> bool:
    return item.head.kind == "Service" and value_at(item.tree, "spec.clusterIP") == "None"
