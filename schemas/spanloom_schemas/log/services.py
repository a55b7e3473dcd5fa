"""What the gateway keeps on the record of a service, and on that of each replica."""

from typing import Any

from msgspec.structs import replace

from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import Endpoint
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobChange, JobSpec
from spanloom_schemas.values import Message

SETTING_KEYS = ("replicas", "schedule", "rollout")
PROGRAM_KEYS = ("image", "command", "env", "template", "roles", "per_cluster")  # these make a revision


class Halt(Message, frozen=True):
    reason: Reason
    back_to: int  # the revision that further replicas get


class Service(Message, frozen=True):
    spec: JobSpec  # as last changed
    revisions: dict[int, JobSpec]  # those that may still be run
    revision: int = 1
    last_revision: int = 1  # ahead of `revision` after a roll back
    scheduled: int = 0  # the replicas that the schedule asks for just now
    made: int = 0  # replicas so far, which numbers the next
    halt: Halt | None = None

    @property
    def replicas(self) -> int:
        return 1 if self.spec.replicas is None else self.spec.replicas

    @property
    def wanted(self) -> int:
        return max(self.replicas, self.scheduled)


class Replica(Message, frozen=True):
    service: str  # its job id
    service_name: str
    index: int
    revision: int
    ready_in: AttemptId | None = None  # the last attempt that passed its check
    endpoint: Endpoint | None = None  # of that attempt, while it passes


def given_fields(change: JobChange | JobSpec, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(change, key)) is not None}


def apply_change(spec: JobSpec, change: JobChange) -> JobSpec:
    env = {name: value for name, value in (spec.env | (change.env or {})).items() if value is not None}
    return replace(spec, **given_fields(change, SETTING_KEYS + PROGRAM_KEYS) | {"env": env})
