"""Reads a file of jobs: Spanloom's own, the manifests of Kubernetes workloads, or an sbatch script.

`reader` finds the workloads among a file's objects and their pod sets, a module of `kinds` plays each one's
controller, and `convert` makes one job of those. `queues` reads Kueue's queues.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from spanloom.manifests import rendezvous
from spanloom.manifests.job_file import Entry, JobFile
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.parsing.documents import RawDocument, parse_documents
from spanloom_schemas.spec.job import JobSpec

if TYPE_CHECKING:
    from spanloom_schemas.spec.workload_kinds import WorkloadKind


def holds_jobs(text: str) -> bool:
    """Returns whether the text looks like jobs or manifests, and not like a tool's dump."""
    keys = set(re.findall(r"""(?<![^\s{,])["']?(apiVersion|name|gpus)["']?\s*:""", text))
    return "apiVersion" in keys or keys == {"name", "gpus"}


def is_script(text: str) -> bool:
    return bool(re.match(r"\s*#! ?/", text) or re.search(r"(?m)^#SBATCH\s", text))


def read_jobs(text: str, source: str, kinds: Sequence["WorkloadKind"] = ()) -> JobFile:
    """Returns the file's jobs. `kinds` are an operator's additions to the table of kinds."""
    # The readers are imported late, so that an ordinary job file is read quickly.
    if is_script(text):
        from spanloom.manifests.slurm.job import read_script

        return read_script(text, source)
    documents = parse_documents(text, source)
    if any(map(is_manifest, documents)):
        from spanloom.manifests.reader import read_manifests

        return read_manifests(documents, kinds)
    entries = {index: _read_job(document) for index, document in enumerate(documents)}
    reordered = (index for index, entry in entries.items() if rendezvous.reorders_ranks(entry.spec))
    notes = [str(documents[index].error(rendezvous.INSTEAD, "")) for index in reordered]
    return JobFile(list(entries.values()), notes)


def is_manifest(document: RawDocument) -> bool:
    return isinstance(document.tree, dict) and not document.tree.keys().isdisjoint(("apiVersion", "metadata"))


def _read_job(document: RawDocument) -> Entry:
    with document.locate_errors():
        if not isinstance(document.tree, dict | list):
            raise InputError("this is not a job file, a Kubernetes manifest or an sbatch script")
        return Entry.of(convert_tree(document.tree, JobSpec))
