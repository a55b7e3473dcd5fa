"""Reads future times and lengths of time as people type them. One that could mean two things is refused."""

import re
import time
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

_UNITS_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([dhms])"
_DATE_AND_TIME = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2})?) *(.*)")
_OFFSET = r"Z|[+-][0-9]{2}(:?[0-5][0-9])?"
_ZONES = "Z, an offset such as +01:00, or a name such as Europe/Berlin"


def length_s(text: str) -> float:
    if not re.fullmatch(f"(?:{_AMOUNT})+", text):
        raise ValueError("expected a length of time with its unit, such as 90m, 8h or 1d12h")
    return sum(float(amount) * _UNITS_S[unit] for amount, unit in re.findall(_AMOUNT, text))


def start_time_s(text: str) -> float:
    """Also takes `now`, and a length of time from now."""
    if text == "now" or text.startswith("+"):
        return round(time.time() + (0 if text == "now" else length_s(text[1:])))
    return zoned_time_s(text)


def zoned_time_s(text: str) -> float:
    if not (match := _DATE_AND_TIME.fullmatch(text.strip())):
        raise ValueError("expected a date, a time and a zone, such as '2030-01-31 09:00 Europe/Berlin'")
    local, zone = match.groups()
    if zone == "UTC" or re.fullmatch(_OFFSET, zone):
        return datetime.fromisoformat(local + zone.replace("UTC", "Z")).timestamp()
    # CST is three zones, and the sign of Etc/GMT+1 is the opposite of what it seems.
    if "/" not in zone or zone.startswith("Etc/") or zone not in available_timezones():
        raise ValueError(f"end the time with its zone: {_ZONES}")
    first = datetime.fromisoformat(local).replace(tzinfo=ZoneInfo(zone))
    if first.timestamp() != first.replace(fold=1).timestamp():
        happens = "comes twice" if first.timestamp() < first.replace(fold=1).timestamp() else "is skipped"
        raise ValueError(f"the clocks change in {zone}, so this time {happens}; give an offset instead")
    return first.timestamp()
