"""Parses Kubernetes resource quantities."""

import re
from functools import lru_cache

_QUANTITY = re.compile(
    r"\+?(\d{1,30}(?:\.\d*)?|\.\d+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([+-]?\d{1,2}))?", re.ASCII
)


_SCALES = {
    **{f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGTPE", 1)},
    **{prefix: 1000.0**power for power, prefix in enumerate("num kMGTPE", -3)},
}


Quantity = str | int | float


@lru_cache(maxsize=4096)
def parse_quantity(quantity: Quantity) -> float:
    """Returns the number that `1500m` or `80Gi` stands for, or 0 if it is negative or unreadable."""
    match = _QUANTITY.fullmatch(str(quantity))
    if match is None:
        return 0
    digits, suffix, exponent = match.groups()
    return float(digits) * _SCALES.get(suffix, 1) * 10.0 ** int(exponent or 0)
