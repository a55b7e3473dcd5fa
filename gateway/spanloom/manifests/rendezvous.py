"""Notices a job that insists on one of torchrun's dynamic rendezvous, which number the nodes themselves."""

import re
from collections.abc import Iterator
from typing import Any

from spanloom_schemas.spec.job import JobSpec

INSTEAD = (
    "torchrun's dynamic rendezvous ranks the workers by address, and not in the order that they were placed; "
    "leave the backend out, for the static one"
)
_DYNAMIC = re.compile(r"(?:--rdzv[-_]backend|PET_RDZV_BACKEND)[= ]+(?:value )?[\"']?(?:c10d|etcd)")


def reorders_ranks(spec: JobSpec) -> bool:
    if (spec.workers or spec.gpus // (spec.gpus_per_worker or 1)) <= 1:
        return False
    written = [spec.command, spec.env, spec.template, [role.template for role in spec.roles]]
    return bool(_DYNAMIC.search(" ".join(_words(written))))


def _words(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for item in tree.items() if isinstance(tree, dict) else tree:
            yield from _words(item)
