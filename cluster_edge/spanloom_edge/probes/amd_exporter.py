"""The metrics of AMD's device metrics exporter, whose names may have a prefix such as `amd_`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from spanloom_edge.core.health.readings import Reading, Signal
from spanloom_edge.probes.metrics import NodeOf, Sample, index_in, values_of

_SIGNALS = {
    "health": Signal.VENDOR_HEALTH,
    "ecc_uncorrect_total": Signal.UNCORRECTED_ERRORS,
    "ecc_correct_total": Signal.CORRECTED_ERRORS,
    "edge_temperature": Signal.TEMPERATURE,
    "junction_temperature": Signal.JUNCTION_TEMPERATURE,
    "memory_temperature": Signal.MEMORY_TEMPERATURE,
}
_PREFIX = "(?:[a-z]+_)?gpu_"
_NAME = re.compile(rf"{_PREFIX}(\w+)")

NAMES = rf"{_PREFIX}\w+"
JUDGED = f"{_PREFIX}(?:{'|'.join(_SIGNALS)})"
LABELS = ("gpu_id", "GPU_ID", "gpu_uuid", "GPU_UUID", "gpu_partition_id")


def readings(samples: Iterable[Sample], node_of: NodeOf) -> Iterator[Reading]:
    """Early releases give no index, so their GPUs are numbered as they first appear."""
    nodes: defaultdict[str | None, dict[str, list[Sample]]] = defaultdict(dict)
    for sample in samples:
        identity = next(filter(None, map(sample.labels.get, LABELS[:-1])), None)
        if identity and _NAME.fullmatch(sample.name):
            nodes[node_of(sample.labels)].setdefault(identity, []).append(sample)
    for node, gpus in nodes.items():
        for position, (identity, rows) in enumerate(gpus.items()):
            values = values_of(rows, _signal_of)
            if any(_signal_of(row.name) is Signal.VENDOR_HEALTH and row.value == 0 for row in rows):
                values[Signal.VENDOR_HEALTH] = 0  # one bad partition is enough
            index = index_in(identity)
            usable = any(row.is_usable for row in rows)
            yield Reading(node, position if index is None else index, values, usable=usable)


def _signal_of(name: str) -> Signal | None:
    return _SIGNALS.get(name.partition("gpu_")[2])
