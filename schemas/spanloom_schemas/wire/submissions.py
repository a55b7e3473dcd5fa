"""The messages with which an edge submits, reads and cancels the jobs of its cluster's objects.

An edge names each job by a key of its own choosing, so a repeated request changes nothing.
"""

from typing import Annotated, Any

from msgspec import Meta, field

from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.values import Message, Name

EDGE_ACTOR = "edge:"  # with a cluster's name, the log's actor for what its edge asks
WORKLOAD_KEY = "workload/"  # starts the key of a job whose pods a controller in that cluster creates
MAX_BATCH = 64
MAX_JOB_BYTES = 256 * 1024  # as in the API

_Keys = Annotated[tuple[Name, ...], Meta(max_length=MAX_BATCH)]


class SubmissionRequest(Message, frozen=True):
    # Job files, each parsed by itself so that a bad one does not spoil the others.
    submit: Annotated[dict[Name, dict[str, Any]], Meta(max_length=MAX_BATCH)] = field(default_factory=dict)
    cancel: _Keys = ()
    read: _Keys = ()
    list_after: str | None = None  # asks for the next keys of the edge's unfinished jobs, in order


class JobStatus(Message, frozen=True):
    state: str  # as the API gives it; `rejected` if the job was not taken
    id: str = ""
    reason: Reason | None = None
    gpus: int = 0
    runs: int = 0
    nodes: str = ""  # of the latest run, in words
    last_stop: str = ""  # which run was the last to be stopped, and why

    @property
    def has_ended(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled") or (
            self.state == "rejected" and bool(self.id)
        )


class SubmissionReply(Message, frozen=True):
    jobs: dict[str, JobStatus] = field(default_factory=dict)  # by key; one that names no job is left out
    keys: tuple[str, ...] = ()
    error: str | None = None  # some of the request may have been carried out


def workload_key(actor: str, key: str | None) -> str | None:
    """Returns a submission's key if an edge submitted it for pods that are not Spanloom's own."""
    return key if key and actor.startswith(EDGE_ACTOR) and key.startswith(WORKLOAD_KEY) else None
