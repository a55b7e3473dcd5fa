"""The state of a service and of each replica, as the gateway keeps it and snapshots store it."""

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
    """Why a rollout stopped, and which revision it fell back to."""

    reason: Reason
    back_to: int  # the revision that further replicas get


class Service(Message, frozen=True):
    spec: JobSpec  # as last changed
    revisions: dict[int, JobSpec]  # the revisions that may still run
    revision: int = 1
    last_revision: int = 1  # ahead of `revision` after a roll back
    scheduled: int = 0  # the replicas that the schedule asks for just now
    made: int = 0  # the replicas created so far, which numbers the next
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
    """Returns those of the `keys` that the change sets, with their values."""
    return {key: value for key in keys if (value := getattr(change, key)) is not None}


def apply_change(spec: JobSpec, change: JobChange) -> JobSpec:
    """Returns a service's spec after the change. `env` is merged, and other keys are replaced."""
    env = {name: value for name, value in (spec.env | (change.env or {})).items() if value is not None}
    return replace(spec, **given_fields(change, SETTING_KEYS + PROGRAM_KEYS) | {"env": env})
