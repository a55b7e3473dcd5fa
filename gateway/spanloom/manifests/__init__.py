"""Reads a file of jobs, which may be Spanloom's own or the manifests of Kubernetes workloads."""

import re

from spanloom.manifests.entries import Entry, JobFile
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.parsing.documents import RawDocument, parse_documents
from spanloom_schemas.spec.job import JobSpec


def holds_jobs(text: str) -> bool:
    """As against a dump of some tool's."""
    keys = set(re.findall(r"""(?<![^\s{,])["']?(apiVersion|name|gpus)["']?\s*:""", text))
    return "apiVersion" in keys or keys == {"name", "gpus"}


def read_jobs(text: str, source: str) -> JobFile:
    documents = parse_documents(text, source)
    if not any(map(_is_manifest, documents)):
        return JobFile([_read_job(document) for document in documents], notes=[])
    # Here, so that an ordinary job file does not wait for the import.
    from spanloom.manifests.kinds import read_manifests

    return read_manifests(documents)


def _is_manifest(document: RawDocument) -> bool:
    return isinstance(document.tree, dict) and not document.tree.keys().isdisjoint(("apiVersion", "metadata"))


def _read_job(document: RawDocument) -> Entry:
    with document.at_fault():
        return Entry.of(convert_tree(document.tree, JobSpec))
