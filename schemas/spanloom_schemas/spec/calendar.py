"""What an operator puts in the calendar: GPUs for a tenant, or nodes out of service, for a time."""

from typing import Annotated

from msgspec import Meta

from spanloom_schemas.values import Amount, Document, Name, PositiveCount, Token

_Names = Annotated[tuple[Name, ...], Meta(min_length=1)]


class TenantGpus(Document, frozen=True):
    """The GPUs of a booking. The last three keys limit where they are, as they do in a job."""

    tenant: Name
    gpus: PositiveCount
    models: _Names | None = None
    clusters: _Names | None = None
    within: Name | None = None


class Maintenance(Document, frozen=True):
    """Some nodes of a cluster, or one of its domains. With neither, all the nodes that it has now."""

    cluster: Name
    nodes: _Names | None = None
    domain: _Names | None = None  # a path from the widest level, such as ("b0", "r3")


class EntrySpec(Document, frozen=True):
    """One entry of the calendar. Exactly one of `booking` and `maintenance` is set."""

    name: Token
    from_s: Amount
    to_s: Amount
    booking: TenantGpus | None = None
    maintenance: Maintenance | None = None
    stop_unsaved: bool = False  # whether it may be made although running jobs would lose their work
