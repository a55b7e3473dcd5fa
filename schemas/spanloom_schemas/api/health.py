"""The API's views of unhealthy devices and links."""

from typing import Literal

from msgspec import field

from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import Standing
from spanloom_schemas.values import Message
from spanloom_schemas.wire.monitor import DeviceView, SourceView


class Accepted(Message, frozen=True):
    cluster: str  # whose edge has taken it, and is about to report what follows


class LinkHealth(Message, frozen=True, omit_defaults=False):
    between: tuple[str, str]
    since_s: float | None  # of its last step; None if neither edge answers
    reasons: tuple[str, ...]
    gbps: float  # as built
    usable_gbps: float  # what works, less the outside load
    reserved_gbps: float
    latency_us: float
    jobs: tuple[str, ...]
    job_ids: tuple[str, ...] = ()  # in the same order


class NodeFailure(Message, frozen=True):
    """One piece of evidence. The keys from `job` on are only for a reader who sees that job."""

    at_s: float
    cause: Literal["fault", "crash"]
    job: str | None = None  # its id
    name: str | None = None
    tenant: str | None = None
    submitted_by: str | None = None
    worker: int | None = None


class Offender(Message, frozen=True):
    cluster: str
    node: str
    standing: Standing
    review_s: float | None  # when its oldest failure expires, and it is judged again
    failures: list[NodeFailure]  # oldest first


class StalledJob(Message, frozen=True):
    id: str
    name: str
    tenant: str
    gpus: int
    reason: Reason


class HealthView(Message, frozen=True, omit_defaults=False):
    devices: list[DeviceView]  # that are not healthy, worst first
    omitted: int  # unknown devices beyond those that each edge lists
    links: list[LinkHealth]  # that are not as built
    sources: list[SourceView]
    unanswered: list[str]  # clusters whose edge did not say how its sources are
    offenders: list[Offender] = field(default_factory=list)  # closed nodes first, and then suspect ones
    stalled: list[StalledJob] = field(default_factory=list)  # that run, and are flagged as idle or stalled
