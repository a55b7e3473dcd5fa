"""Parses Kubernetes resource quantities, and adds up a pod's requests as kube-scheduler does."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

_QUANTITY = re.compile(
    r"\+?(\d{1,30}(?:\.\d*)?|\.\d+)(?:([KMGTPE]i|[numkMGTPE])|[eE]([+-]?\d{1,2}))?", re.ASCII
)


_SCALES = {
    **{f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGTPE", 1)},
    **{prefix: 1000.0**power for power, prefix in enumerate("num kMGTPE", -3)},
}


Quantity = str | int | float
Amounts = Counter[str]  # in thousandths, by resource


@lru_cache(maxsize=4096)
def parse_quantity(quantity: Quantity) -> float:
    """Returns the number that `1500m` or `80Gi` stands for, or 0 if it is negative or unreadable."""
    match = _QUANTITY.fullmatch(str(quantity))
    if match is None:
        return 0
    digits, suffix, exponent = match.groups()
    return float(digits) * _SCALES.get(suffix, 1) * 10.0 ** int(exponent or 0)


def amounts(quantities: Mapping[str, Quantity] | None) -> Amounts:
    return Counter({name: round(parse_quantity(text) * 1000) for name, text in (quantities or {}).items()})


def effective_requests(
    containers: Iterable[Amounts], init_containers: Iterable[tuple[Amounts, str | None]], whole_pod: Amounts
) -> Amounts:
    """Returns what a pod requests, less its overhead. Each init container comes with its restart policy.

    Init containers run in turn, beside the sidecars before them.
    """
    peak, running = Amounts(), Amounts()
    for requests, restart_policy in init_containers:
        with_it = running + requests
        peak |= with_it
        if restart_policy == "Always":
            running = with_it
    return peak | sum(containers, running) | whole_pod
