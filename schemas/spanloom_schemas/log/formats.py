"""What each format of the log adds. A gateway that knows only earlier formats would stop at any of it."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

# One name a line, in one of three forms:
#   "job.cloned.v1"         an event's tag
#   "JobSpec.colour"        a key of a struct
#   "JobSpec.kind=cron"     a value of a key that allows only certain values
ADDED: dict[int, set[str]] = {
    2: {
        "LogOpened.format",
        "Tenant.edges",
        "GangReleased.reason",
        "nic_health.changed.v1",
        "worker.failed.v1",
        "progress.changed.v1",
        "run.stalled.v1",
        "PartEnded.step",
        "JobSpec.progress_timeout_s",
        "Policy.stalled_after_s",
        "Restriction.missing_gpus",
        "ServiceUpdated.accelerator",
        "ServiceUpdated.per_worker",
        "part.evicted.v1",
        "slice.jobs_cancelled.v1",
        "part.vetted.v1",
        "calendar.added.v1",
        "calendar.moved.v1",
        "calendar.began.v1",
        "calendar.ended.v1",
        "vetting.began.v1",
        "vetting.ended.v1",
        "job.cluster_ruled_out.v1",
        "JobSpec.checkpoint_on_request",
        "JobSpec.checkpoint_every_s",
        "JobSpec.worker_sets",
        "JobSpec.after",
        "JobSubmitted.after",
        "node.blamed.v1",
        "node.judged.v1",
        "Policy.offender_window_s",
        "Policy.wide_gpus",
        "Policy.most_closed_percent",
        "Role.gpus_per_worker",
        "Role.per_worker",
        "Role.ends_job",
        "JobSpec.interactive",
        "session.opened.v1",
        "Policy.unsaved_protection_s",
        "JobChange.time_limit_s",
        "JobChanged.time_limit_s",
        "TokenIssued.renewal",
        "token.renewed.v1",
    },
}


def first_too_new(events: Sequence[Struct], log_format: int) -> tuple[str, int] | None:
    """Returns the first name in the events that a log of this format cannot hold, with its format."""
    newer = {name: version for version, names in ADDED.items() if version > log_format for name in names}
    if not newer:
        return None
    names = _names(events, msgspec.to_builtins(events), "")
    return next(((name, newer[name]) for name in names if name in newer), None)


def _names(value: Any, stored: Any, key: str) -> Iterator[str]:
    """Yields the names that a value holds. `stored` is its plain form, which lacks keys at their defaults."""
    if isinstance(value, Struct):
        if tag := value.__struct_config__.tag:
            yield str(tag)
        for attribute, field in zip(value.__struct_fields__, value.__struct_encode_fields__, strict=True):
            if field in stored:
                name = f"{type(value).__name__}.{field}"
                yield name
                yield from _names(getattr(value, attribute), stored[field], name)
    elif isinstance(value, dict):
        yield from _names(list(value.items()), list(stored.items()), key)
    elif isinstance(value, list | tuple):
        for item, stored_item in zip(value, stored, strict=True):
            yield from _names(item, stored_item, key)
    elif isinstance(value, str):
        yield f"{key}={value}"
