"""Reads the Kubernetes objects of one file: each workload becomes a job, and the others are named."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from spanloom.manifests.batch import Job
from spanloom.manifests.entries import Entry, JobFile
from spanloom.manifests.gangs import entry_of
from spanloom.manifests.jobset import JobSet
from spanloom.manifests.leader_worker import LeaderWorkerSet
from spanloom.manifests.pod_sets import JOB_ID
from spanloom.manifests.pytorch import PyTorchJob
from spanloom.manifests.shapes import PLACEHOLDER, Json, Note, Object, Shape, plain, shaped, unfilled, unread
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


class _List(Shape, frozen=True):
    items: tuple[Json, ...] = ()


class _Found(NamedTuple):
    document: RawDocument
    place: str  # in the document, if that is a list
    tree: Json
    head: Object

    @contextmanager
    def at_fault(self) -> Iterator[None]:
        with self.document.at_fault(), errors_under(self.place) if self.place else nullcontext():
            yield

    def note(self, place: str, text: str) -> str:
        return str(self.document.error(text, f"{self.place}.{place}".strip(".")))


def read_manifests(documents: list[RawDocument]) -> JobFile:
    entries, notes, others = [], list[str](), []
    for found in (found for document in documents for found in _objects(document)):
        if shape := _WORKLOADS.get((found.head.api_version.partition("/")[0], found.head.kind)):
            with found.at_fault():
                entry, unmet = _read_workload(found.tree, shape)
            entries.append(entry)
            notes += (found.note(note.place, f"not honoured: {note.instead}") for note in unmet)
        else:
            others.append(found)
    if not entries:
        kinds = dict.fromkeys(f"{found.head.kind} of {found.head.api_version}" for found in others)
        held = join_words(list(kinds)[:5] or ["nothing"], "and")
        cause = f"it holds {held}, and Spanloom runs a {join_words(kind for _, kind in _WORKLOADS)}"
        raise InputError(cause, source=documents[0].source)
    subdomains = {role.template["spec"].get("subdomain") for entry in entries for role in entry.spec.roles}
    for found in others:
        if not (_is_headless(found) and found.head.metadata.name in subdomains):  # the edge makes that one
            name = f"{found.head.kind} {found.head.metadata.name or ''}".strip()
            notes.append(
                found.note("kind", f"not honoured: Spanloom does not create the {name}; use kubectl")
            )
    return JobFile(entries, notes)


def _objects(document: RawDocument) -> Iterator[_Found]:
    with document.at_fault():
        tree = plain(document.tree)
        trees = {"": tree}
        if isinstance(tree, dict) and str(tree.get("kind")).endswith("List"):  # as `kubectl get` gives
            trees = {f"items[{index}]": item for index, item in enumerate(shaped(tree, _List).items)}
        for place, each in trees.items():
            with errors_under(place) if place else nullcontext():
                head = shaped(each, Object)
            yield _Found(document, place, each, head)


def _read_workload(tree: Json, shape: type[_Workload]) -> tuple[Entry, list[Note]]:
    manifest = shaped(tree, shape)
    metadata, notes = manifest.metadata, list(unread(tree, manifest))
    name = metadata.name or re.sub(r"(?<=.)-\Z", "", metadata.generate_name or "")
    if not name:
        raise InputError("the key 'name' is missing", place="metadata")
    if found := PLACEHOLDER.search(name):
        raise InputError(unfilled(found[0]), place="metadata.name")
    # As the API server would, give each submission a name of its own in the cluster. Replicas share theirs.
    in_cluster = name if metadata.name or shape is LeaderWorkerSet else f"{name}-{JOB_ID}"
    entry = entry_of(manifest, name, manifest.workload(in_cluster, notes), notes)
    return entry, list(dict.fromkeys(notes))


def _is_headless(found: _Found) -> bool:
    spec = found.tree.get("spec")
    return found.head.kind == "Service" and isinstance(spec, dict) and spec.get("clusterIP") == "None"
