"""The calendar, as the API shows it."""

from typing import Literal

from msgspec import Struct


class CalendarEntry(Struct, frozen=True):
    """A booking, or a time of maintenance. A member gets no name, tenant or author of another's booking."""

    name: str | None
    kind: Literal["booking", "maintenance"]
    tenant: str | None
    from_s: float
    to_s: float
    state: Literal["planned", "active"]
    gpus: int  # that were booked, or that the nodes under maintenance have
    gpus_short: int  # of a booking: those that have failed, and for which there is no spare yet
    nodes: dict[str, list[str]]  # by cluster; a booking's may change
    jobs_at_risk: list[str]  # the ids of the reader's jobs there that cannot save, or leave, in time
    made_by: str | None


class CalendarView(Struct, frozen=True):
    entries: list[CalendarEntry]  # the earliest first; those that have ended are only in the log
