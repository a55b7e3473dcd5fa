"""Reads a health dump of any known format."""

from msgspec.structs import replace

from spanloom_edge.core.health.readings import Reading
from spanloom_edge.probes import kernel_log, nvidia_smi_query
from spanloom_edge.probes.health import exporters
from spanloom_edge.probes.metrics import Labels
from spanloom_edge.probes.text import clean
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.telemetry import Telemetry

_NODE_LABELS = Telemetry().node_labels


def parse_health(text: str) -> list[Reading] | None:
    """One reading for each device, in order. None if the text is no health dump."""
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
        raise InputError("the health dump identifies no GPU and no NIC", place="line 1")
    return sorted(readings, key=lambda each: (each.node or "", isinstance(each.device, str), each.device))


def _node_of(labels: Labels) -> str | None:
    return next(filter(None, map(labels.get, _NODE_LABELS)), None)
