"""The commands that `decide` takes, and the error with which it refuses one."""

from msgspec import Struct

from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.access import Grant, Renewal
from spanloom_schemas.spec.calendar import EntrySpec
from spanloom_schemas.spec.job import JobChange, JobSpec
from spanloom_schemas.spec.region import RegionConfig

OPERATOR = "operator"  # the actor of what the region file says when a gateway starts


class RefusedError(Exception):
    """The command is well formed, but the region cannot take it. Nothing enters the log."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.reason = Reason(code, message)


class Configure(Struct, frozen=True):
    """Replaces the region's configuration."""

    actor: str
    config: RegionConfig
    file: RegionConfig | None = None


class Submit(Struct, frozen=True):
    actor: str
    job: str  # a new id, which the caller makes
    spec: JobSpec
    request_key: str | None = None


class Change(Struct, frozen=True):
    actor: str
    job: str
    change: JobChange


class Cancel(Struct, frozen=True):
    actor: str
    job: str


class OpenSession(Struct, frozen=True):
    actor: str
    job: str
    attempt: AttemptId
    worker: int
    session: str
    terminal: bool = False


class Fail(Struct, frozen=True):
    """Fails a job on which the gateway's own code has raised."""

    job: str


class Drain(Struct, frozen=True):
    """Drains or undrains a whole cluster, one of its domains, or some of its nodes."""

    actor: str
    cluster: str
    drained: bool
    domain: tuple[str, ...] = ()  # a path from the widest level, such as ("b0", "r3")
    nodes: tuple[str, ...] = ()


class AddEntry(Struct, frozen=True):
    """Puts a booking or maintenance in the calendar."""

    actor: str
    spec: EntrySpec


class CancelEntry(Struct, frozen=True):
    actor: str
    name: str


class Trust(Struct, frozen=True):
    """Clears the failures that count against a node."""

    actor: str
    cluster: str
    node: str


class DeclareLost(Struct, frozen=True):
    actor: str
    cluster: str


class IssueToken(Struct, frozen=True):
    actor: str
    token: str  # a new id, which the caller makes
    holder: str
    grants: tuple[Grant, ...]
    digest: str
    expires_s: float | None = None
    renewal: Renewal | None = None


class RenewToken(Struct, frozen=True):
    """An admin says how long the token lasts from now. With no `lasts_s`, its holder renews it."""

    actor: str
    token: str
    lasts_s: float | None = None


class RevokeToken(Struct, frozen=True):
    actor: str
    token: str


class Finalise(Struct, frozen=True):
    actor: str
    format: int


class SetSilent(Struct, frozen=True):
    """The caller's verdict on a cluster's heartbeats."""

    cluster: str
    silent: bool


class ReportFabric(Struct, frozen=True):
    """The fabric driver's answer: this version is in effect, or it failed."""

    version: int
    failure: str | None = None


class Schedule(Struct, frozen=True):
    """Runs one scheduling round."""


Command = (
    Configure
    | Submit
    | Change
    | Cancel
    | OpenSession
    | Fail
    | Drain
    | Trust
    | AddEntry
    | CancelEntry
    | DeclareLost
    | IssueToken
    | RenewToken
    | RevokeToken
    | Finalise
    | SetSilent
    | ReportFabric
    | Schedule
)
