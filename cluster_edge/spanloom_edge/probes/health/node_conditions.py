"""Parses a Kubernetes node's `status.conditions`."""

from collections.abc import Iterable, Mapping

from spanloom_edge.core.health.readings import Reading


def parse(conditions: Iterable[Mapping[str, object]], node: str) -> Reading:
    pairs = tuple(f"{condition.get('type')}={condition.get('status')}" for condition in conditions)
    return Reading(node, None, conditions=pairs, usable=bool(pairs))
