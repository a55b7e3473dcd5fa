"""Reads the Kubernetes objects of one file. Each workload becomes a job, and other objects get a warning."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from spanloom.manifests.convert import entry_of
from spanloom.manifests.job_file import Entry, JobFile
from spanloom.manifests.kinds.batch_job import Job
from spanloom.manifests.kinds.jobset import JobSet
from spanloom.manifests.kinds.leader_worker import LeaderWorkerSet
from spanloom.manifests.kinds.pytorch_job import PyTorchJob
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
from spanloom.manifests.pod_sets import JOB_ID
from spanloom_schemas.errors import InputError, errors_under, join_words
from spanloom_schemas.parsing.documents import RawDocument

_Workload = PyTorchJob | JobSet | Job | LeaderWorkerSet

# By API group and kind. Volcano has a Job too.
_WORKLOADS: dict[tuple[str, str], type[_Workload]] = {
    ("kubeflow.org", "PyTorchJob"): PyTorchJob,
    ("jobset.x-k8s.io", "JobSet"): JobSet,
    ("batch", "Job"): Job,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): LeaderWorkerSet,
}


class _List(Model, frozen=True):
    items: tuple[Json, ...] = ()


class _Item(NamedTuple):
    document: RawDocument
    place: str  # in the document, if that is a list
    tree: Json
    head: Object

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        with self.document.locate_errors(), errors_under(self.place) if self.place else nullcontext():
            yield

    def note(self, place: str, text: str) -> str:
        return str(self.document.error(text, f"{self.place}.{place}".strip(".")))


def read_manifests(documents: list[RawDocument]) -> JobFile:
    entries, notes, others = [], list[str](), []
    for item in (item for document in documents for item in _objects(document)):
        if kind_type := _WORKLOADS.get((item.head.api_version.partition("/")[0], item.head.kind)):
            with item.locate_errors():
                entry, unmet = _read_workload(item.tree, kind_type)
            entries.append(entry)
            notes += (item.note(note.place, f"not honoured: {note.instead}") for note in unmet)
        else:
            others.append(item)
    if not entries:
        kinds = dict.fromkeys(f"{item.head.kind} of {item.head.api_version}" for item in others)
        held = join_words(list(kinds)[:5] or ["nothing"], "and")
        cause = f"it holds {held}, and Spanloom runs a {join_words(kind for _, kind in _WORKLOADS)}"
        raise InputError(cause, source=documents[0].source)
    subdomains = {role.template["spec"].get("subdomain") for entry in entries for role in entry.spec.roles}
    for item in others:
        if not (_is_headless(item) and item.head.metadata.name in subdomains):  # the edge makes that one
            name = f"{item.head.kind} {item.head.metadata.name or ''}".strip()
            notes.append(item.note("kind", f"not honoured: Spanloom does not create the {name}; use kubectl"))
    return JobFile(entries, notes)


def _objects(document: RawDocument) -> Iterator[_Item]:
    with document.locate_errors():
        tree = plain_tree(document.tree)
        trees = {"": tree}
        if isinstance(tree, dict) and str(tree.get("kind")).endswith("List"):  # as `kubectl get` gives
            trees = {f"items[{index}]": item for index, item in enumerate(decode(tree, _List).items)}
        for place, member in trees.items():
            with errors_under(place) if place else nullcontext():
                head = decode(member, Object)
            yield _Item(document, place, member, head)


def _read_workload(tree: Json, kind_type: type[_Workload]) -> tuple[Entry, list[Note]]:
    manifest = decode(tree, kind_type)
    metadata, notes = manifest.metadata, list(unread_keys(tree, manifest))
    name = metadata.name or re.sub(r"(?<=.)-\Z", "", metadata.generate_name or "")
    if not name:
        raise InputError("the key 'name' is missing", place="metadata")
    if found := PLACEHOLDER.search(name):
        raise InputError(placeholder_message(found[0]), place="metadata.name")
    # As the API server would, give each submission a name of its own in the cluster. Replicas share theirs.
    in_cluster = name if metadata.name or kind_type is LeaderWorkerSet else f"{name}-{JOB_ID}"
    entry = entry_of(manifest, name, manifest.workload(in_cluster, notes), notes)
    return entry, list(dict.fromkeys(notes))


def _is_headless(item: _Item) -> bool:
    spec = item.tree.get("spec")
    return item.head.kind == "Service" and isinstance(spec, dict) and spec.get("clusterIP") == "None"
