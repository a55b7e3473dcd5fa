"""Detects the format of a health dump and parses it."""

from msgspec.structs import replace

from spanloom_edge.core.health.readings import Reading
from spanloom_edge.probes.health import exporters, kernel_log, nvidia_smi_query
from spanloom_edge.probes.health.prometheus import Labels
from spanloom_edge.probes.text import clean
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.telemetry import Telemetry

_NODE_LABELS = Telemetry().node_labels


def parse_health(text: str) -> list[Reading] | None:
    """Returns one reading for each device, in order, or None if the text is not a health dump."""
    text = clean(text)
    if nvidia_smi_query.SIGNATURE.search(text):
        readings = nvidia_smi_query.parse(text, None)
    elif exporters.SIGNATURE.search(text):
        readings = exporters.parse_dump(text, _node_of)
    elif kernel_log.SIGNATURE.search(text):
        readings = kernel_log.parse(text, None)
        if any(reading.device is None for reading in readings):
            readings = [replace(reading, device=index) for index, reading in enumerate(readings)]
    else:
        return None
    if not readings:
        raise InputError(
            "the health dump identifies no GPU and no NIC; copy the whole output", place="line 1"
        )
    return sorted(readings, key=lambda item: (item.node or "", isinstance(item.device, str), item.device))


def _node_of(labels: Labels) -> str | None:
    return next(filter(None, map(labels.get, _NODE_LABELS)), None)
