"""What a daily schedule asks for at a given time."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache
from typing import get_args
from zoneinfo import ZoneInfo, available_timezones

from spanloom_gateway.core.commands import RefusedError
from spanloom_schemas.errors import describe_unknown, quote
from spanloom_schemas.spec.job import Day, Schedule

_DAYS: tuple[Day, ...] = get_args(Day)
_TIME_OF_DAY = re.compile(r"([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00")
_ONE_DAY = timedelta(days=1)
_time_zones = cache(available_timezones)


def check_schedule(schedule: Schedule) -> None:
    if schedule.time_zone not in _time_zones():
        cause = describe_unknown("time zone", schedule.time_zone, _time_zones())
        raise RefusedError("invalid_job", f"schedule.time_zone: {cause}")
    for index, window in enumerate(schedule.windows):
        for key, text in (("start", window.start), ("end", window.end)):
            if not _TIME_OF_DAY.fullmatch(text):
                cause = f"{quote(text)} is not a time of day, such as 08:30 or 22:00"
                raise RefusedError("invalid_job", f"schedule.windows[{index}].{key}: {cause}")


def scheduled_at(schedule: Schedule | None, now_s: float) -> tuple[int, float | None]:
    """Returns the replicas that the schedule asks for, and when that may next change."""
    spans = list(_spans_around(schedule, now_s)) if schedule else []
    replicas = max((count for from_s, until_s, count in spans if from_s <= now_s < until_s), default=0)
    return replicas, min((edge_s for span in spans for edge_s in span[:2] if edge_s > now_s), default=None)


def _spans_around(schedule: Schedule, now_s: float) -> Iterator[tuple[float, float, int]]:
    """Yields each window's start, end and replicas for the days around now, on the zone's wall clock."""
    now = datetime.fromtimestamp(now_s, ZoneInfo(schedule.time_zone))
    today = now.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    for window in schedule.windows:
        start, end = _since_midnight(window.start), _since_midnight(window.end)
        end += _ONE_DAY * (end <= start)
        for day in (today + offset * _ONE_DAY for offset in range(-1, 3)):
            replicas = window.replicas if _DAYS[day.weekday()] in (window.days or _DAYS) else 0
            yield (day + start).timestamp() - schedule.lead_s, (day + end).timestamp(), replicas


def _since_midnight(text: str) -> timedelta:
    hours, minutes = map(int, text.split(":"))
    return timedelta(hours=hours, minutes=minutes)
