"""The API's views of unhealthy devices and links."""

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


class HealthView(Message, frozen=True):
    devices: list[DeviceView]  # that are not healthy, worst first
    omitted: int  # unknown devices beyond those that each edge lists
    links: list[LinkHealth]  # that are not as built
    sources: list[SourceView]
    unanswered: list[str]  # clusters whose edge did not say how its sources are
