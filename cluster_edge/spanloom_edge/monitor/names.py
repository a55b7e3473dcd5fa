"""Finds the node that a metric's labels name, by its name or by any of its addresses."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from ipaddress import ip_address

from spanloom_edge.probes.health.prometheus import Labels

_HOST_AND_PORT = re.compile(r"\[(.+)\](?::[0-9]+)?|([^:]+):[0-9]+")


def nodes_by_address(addresses: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Inverts each node's addresses. One that nodes share, as behind NAT, names none of them."""
    owners: dict[str, set[str]] = {}
    for node, own in addresses.items():
        for address in own:
            owners.setdefault(_spellings(address)[0], set()).add(node)
    return {address: nodes.pop() for address, nodes in owners.items() if len(nodes) == 1}


def node_named(
    keys: Sequence[str], known: Collection[str], by_address: Mapping[str, str], labels: Labels
) -> str | None:
    """Returns the node that the first matching label names. If none matches, returns the first label."""
    values = list(filter(None, map(labels.get, keys)))
    for value in values:
        for name in (value, *_spellings(value)):
            if node := name if name in known else by_address.get(name):
                return node
    return values[0] if values else None


@lru_cache(maxsize=2**15)
def _spellings(value: str) -> tuple[str, ...]:
    """Returns a host without its port: an IP address in its usual form, or a name and its first label."""
    parts = _HOST_AND_PORT.fullmatch(value)
    host = parts[1] or parts[2] if parts else value
    try:
        return (str(ip_address(host)),)
    except ValueError:
        return host, host.partition(".")[0]
