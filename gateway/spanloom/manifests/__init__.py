"""Reads a file of jobs, which holds either Spanloom's own jobs or the manifests of Kubernetes workloads.

`reader` finds the workloads among a file's objects, a module of `kinds` plays each one's controller to get
its pod sets, and `convert` makes one job of those.
"""

import re

from spanloom.manifests import rendezvous
from spanloom.manifests.job_file import Entry, JobFile
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.parsing.documents import RawDocument, parse_documents
from spanloom_schemas.spec.job import JobSpec


def holds_jobs(text: str) -> bool:
    """Returns whether the text looks like jobs or manifests, and not like a tool's dump."""
    keys = set(re.findall(r"""(?<![^\s{,])["']?(apiVersion|name|gpus)["']?\s*:""", text))
    return "apiVersion" in keys or keys == {"name", "gpus"}


def read_jobs(text: str, source: str) -> JobFile:
    documents = parse_documents(text, source)
    if not any(map(_is_manifest, documents)):
        entries = {index: _read_job(document) for index, document in enumerate(documents)}
        reordered = (index for index, entry in entries.items() if rendezvous.reorders_ranks(entry.spec))
        notes = [str(documents[index].error(rendezvous.INSTEAD, "")) for index in reordered]
        return JobFile(list(entries.values()), notes)
    # Imported late, so that an ordinary job file is read quickly.
    from spanloom.manifests.reader import read_manifests

    return read_manifests(documents)


def _is_manifest(document: RawDocument) -> bool:
    return isinstance(document.tree, dict) and not document.tree.keys().isdisjoint(("apiVersion", "metadata"))


def _read_job(document: RawDocument) -> Entry:
    with document.locate_errors():
        return Entry.of(convert_tree(document.tree, JobSpec))
