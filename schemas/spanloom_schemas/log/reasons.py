"""Reasons: the `Reason` that the log stores and the API shows, and the typed causes that are worded as one.

A cause exists for each reason whose words can name another tenant's job. The scheduler fills it in whole. For
a member, the gateway's queries rebuild it with None in place of what that member may not see. No other stored
reason may name, or quote a reason that names, a job of another tenant.
"""

from msgspec import Struct

from spanloom_schemas.errors import count
from spanloom_schemas.values import Message

EVICTION_CODES = ("preempted", "shrunk", "moved_for_floor", "defragmented")
DEPENDENCY_FAILED = "dependency_failed"


class Reason(Message, frozen=True):
    code: str  # for programs
    message: str  # for people


INTERNAL_ERROR = Reason("internal_error", "a fault in Spanloom ended it; the gateway's log has the details")


class JobRef(Struct, frozen=True):
    """A job that a reason or a story names. One that the gateway has forgotten has only its id."""

    id: str
    name: str = ""
    tenant: str = ""
    submitted_by: str = ""


class Eviction(Struct, frozen=True):
    """A gang was stopped, shrunk or moved to make room for another job."""

    code: str  # one of EVICTION_CODES
    preemptor: JobRef | None
    from_gpus: int | None = None  # if it was shrunk
    to_gpus: int | None = None
    in_slice: bool = False

    def reason(self) -> Reason:
        verb = {"preempted": "stopped", "shrunk": "shrunk"}.get(self.code, "moved")
        if self.from_gpus and self.to_gpus:
            verb += f" from {self.from_gpus} to {count(self.to_gpus, 'GPU')}"
        name = self.preemptor.name if self.preemptor else "another job"
        if self.in_slice:
            name += ", which is ahead in the slice"
        elif self.preemptor:
            name += f", of tenant {self.preemptor.tenant}"
        return Reason(self.code, f"{verb} to make room for {name}")


class Displacement(Struct, frozen=True):
    """A job had to leave GPUs that its slice gave up."""

    slice: str = ""  # its name
    cause: Reason | None = None  # why the slice's run was stopped

    def reason(self) -> Reason:
        if self.cause is None:
            return Reason("displaced", "its slice gave up these GPUs")
        return Reason("displaced", f"slice {self.slice}: {self.cause.message}")


class FabricFailure(Struct, frozen=True):
    """The fabric driver failed to set up circuits or partitions."""

    detail: str | None  # the driver's words, which may name any slice

    def reason(self) -> Reason:
        detail = "" if self.detail is None else f": {self.detail}"
        return Reason("fabric_failed", f"the fabric driver failed{detail}")


class LateReplica(Struct, frozen=True):
    """The replica that halted a rollout."""

    name: str
    revision: int
    ready_within_s: float
    cause: Reason | None  # of its back-off, or of its last failed run


class RolloutHalt(Struct, frozen=True):
    """A rollout was halted because a replica of the new revision was not ready in time."""

    late: LateReplica | None
    back_to: int  # the revision that serves on

    def reason(self) -> Reason:
        if (late := self.late) is None:
            why = "the new revision is halted, because a replica was not ready in time"
        else:
            cause = f" ({late.cause.message})" if late.cause else ""
            why = (
                f"revision {late.revision} is halted, because {late.name} was not ready within "
                f"{late.ready_within_s:g} s{cause}"
            )
        return Reason("rollout_halted", f"{why}; revision {self.back_to} serves on")
