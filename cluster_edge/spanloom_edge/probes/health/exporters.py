"""Parses the metrics of dcgm-exporter, AMD's exporter and node_exporter, scraped or from Prometheus."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from spanloom_edge.core.health.readings import Reading, Signal
from spanloom_edge.probes.health.prometheus import (
    NodeOf,
    Sample,
    bus_address,
    index_in,
    parse_answer,
    parse_samples,
    values_of,
)
from spanloom_schemas.errors import InputError

_DCGM_NAMES = r"DCGM_(?:FI|EXP)_\w+"
_DCGM_LABELS = ("gpu", "UUID", "pci_bus_id", "GPU_I_ID")

# Where two names have one signal, DCGM has renamed the field.
DCGM_SIGNALS = {
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": Signal.UNCORRECTED_ERRORS,
    "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL": Signal.CORRECTED_ERRORS,
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": Signal.REMAP_FAILED,
    "DCGM_FI_DEV_ROW_REMAP_FAILED": Signal.REMAP_FAILED,
    "DCGM_FI_DEV_XID_ERRORS": Signal.XID,
    "DCGM_FI_DEV_XID_ERROR": Signal.XID,
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": Signal.SLOWDOWN,
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": Signal.SLOWDOWN,
    "DCGM_FI_DEV_GPU_TEMP": Signal.TEMPERATURE,
    "DCGM_FI_DEV_GPU_TEMP_CELSIUS": Signal.TEMPERATURE,
    "DCGM_FI_DEV_MEMORY_TEMP": Signal.MEMORY_TEMPERATURE,
    "DCGM_FI_DEV_MEMORY_TEMP_CELSIUS": Signal.MEMORY_TEMPERATURE,
    "DCGM_FI_DEV_PCIE_REPLAY_COUNTER": Signal.PCIE_REPLAYS,
    "DCGM_FI_DEV_PCIE_REPLAY_TOTAL": Signal.PCIE_REPLAYS,
    "DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL": Signal.NVLINK_ERRORS,
    "DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_TOTAL": Signal.NVLINK_ERRORS,
    "DCGM_FI_DEV_GPU_UTIL": Signal.UTILIZATION,
}
_DCGM_USED = "|".join(DCGM_SIGNALS)


def _dcgm_readings(samples: Iterable[Sample], node_of: NodeOf) -> Iterator[Reading]:
    """Yields one reading for each physical GPU, whose samples MIG instances and pods repeat."""
    gpus: defaultdict[tuple[str | None, str], list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.name.startswith("DCGM_") and "gpu" in sample.labels:
            gpus[node_of(sample.labels), sample.labels["gpu"]].append(sample)
    for (node, label), rows in gpus.items():
        if (index := index_in(label)) is None:
            continue
        values, usable = values_of(rows, DCGM_SIGNALS.get), any(row.is_usable for row in rows)
        values.pop(Signal.XID, None)  # the highest code is not the worst
        bus, uuid = bus_address(rows[0].labels.get("pci_bus_id", "")), rows[0].labels.get("UUID")
        yield Reading(node, index, values, _last_xids(rows), bus=bus, uuid=uuid, usable=usable)


def _last_xids(rows: Iterable[Sample]) -> tuple[int, ...] | None:
    """Returns a GPU's last XIDs, or None if unreadable. The exporter omits the series until the first."""
    series = [row for row in rows if DCGM_SIGNALS.get(row.name) is Signal.XID]
    codes = tuple(int(row.value) for row in series if row.is_usable)
    return codes if codes or not series else None


_AMD_SIGNALS = {
    "health": Signal.VENDOR_HEALTH,
    "ecc_uncorrect_total": Signal.UNCORRECTED_ERRORS,
    "ecc_correct_total": Signal.CORRECTED_ERRORS,
    "edge_temperature": Signal.TEMPERATURE,
    "junction_temperature": Signal.JUNCTION_TEMPERATURE,
    "memory_temperature": Signal.MEMORY_TEMPERATURE,
    "gfx_activity": Signal.UTILIZATION,
}
_AMD_PREFIX = "(?:[a-z]+_)?gpu_"
_AMD_NAME = re.compile(rf"{_AMD_PREFIX}(\w+)")

_AMD_NAMES = rf"{_AMD_PREFIX}\w+"
_AMD_USED = f"{_AMD_PREFIX}(?:{'|'.join(_AMD_SIGNALS)})"
_AMD_LABELS = ("gpu_id", "GPU_ID", "gpu_uuid", "GPU_UUID", "gpu_partition_id")


def _amd_readings(samples: Iterable[Sample], node_of: NodeOf) -> Iterator[Reading]:
    """Yields one reading for each GPU. Early releases give no index, so the order of appearance is used."""
    nodes: defaultdict[str | None, dict[str, list[Sample]]] = defaultdict(dict)
    for sample in samples:
        identity = next(filter(None, map(sample.labels.get, _AMD_LABELS[:-1])), None)
        if identity and _AMD_NAME.fullmatch(sample.name):
            nodes[node_of(sample.labels)].setdefault(identity, []).append(sample)
    for node, gpus in nodes.items():
        for position, (identity, rows) in enumerate(gpus.items()):
            values = values_of(rows, _amd_signal)
            if any(_amd_signal(row.name) is Signal.VENDOR_HEALTH and row.value == 0 for row in rows):
                values[Signal.VENDOR_HEALTH] = 0  # one bad partition is enough
            index = index_in(identity)
            usable = any(row.is_usable for row in rows)
            uuid = rows[0].labels.get("gpu_uuid") or rows[0].labels.get("GPU_UUID")
            yield Reading(node, position if index is None else index, values, uuid=uuid, usable=usable)


def _amd_signal(name: str) -> Signal | None:
    return _AMD_SIGNALS.get(name.partition("gpu_")[2])


_PORT_STATE = "node_infiniband_state_id"
_ACTIVE = 4
_PORT_COUNTERS = {
    "node_infiniband_link_downed_total": Signal.LINK_DOWNS,
    "node_infiniband_port_errors_received_total": Signal.RECEIVE_ERRORS,
}

_INFINIBAND_NAMES = r"node_infiniband_\w+"
_INFINIBAND_USED = "|".join((_PORT_STATE, *_PORT_COUNTERS))
_INFINIBAND_LABELS = ("device", "port")


def _infiniband_readings(samples: Iterable[Sample], node_of: NodeOf) -> Iterator[Reading]:
    """Yields one reading for each InfiniBand or RoCE NIC. One active port is enough."""
    nics: defaultdict[tuple[str | None, str], list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.name.startswith("node_infiniband_") and sample.labels.get("device"):
            nics[node_of(sample.labels), sample.labels["device"]].append(sample)
    for (node, name), rows in nics.items():
        values = values_of(rows, _PORT_COUNTERS.get)
        states = [row for row in rows if row.name == _PORT_STATE]
        is_active = any(state.value == _ACTIVE for state in states)
        if is_active or (states and all(state.is_usable for state in states)):
            values[Signal.PORT_ACTIVE] = is_active
        yield Reading(node, name, values, usable=bool(values))


_NAMES = "|".join((_DCGM_NAMES, _AMD_NAMES, _INFINIBAND_NAMES))
_USED = "|".join((_DCGM_USED, _AMD_USED, _INFINIBAND_USED))
_LABELS = ("__name__", *_DCGM_LABELS, *_AMD_LABELS, *_INFINIBAND_LABELS)
_ANY_LINE = re.compile(rf"(?:{_NAMES})\s*(?:\{{|\Z)")
_USED_LINE = re.compile(rf"(?:{_USED})\b")

SIGNATURE = re.compile(rf"(?m)^[ \t]*(?:{_NAMES})[ \t]*\{{")


def parse_dump(text: str, node_of: NodeOf) -> list[Reading]:
    """Parses saved metrics. Every metric of a device counts, so that all devices are listed."""
    return _readings(parse_samples(text, _ANY_LINE), node_of)


def parse_scrape(text: str, node_of: NodeOf) -> list[Reading]:
    """Parses a live scrape, reading only the metrics that the rules use."""
    if text and not text.endswith("\n"):
        raise InputError("the scrape is cut short: its last line has no end")
    return _readings(parse_samples(text, _USED_LINE), node_of)


def health_query(series: str, node_labels: Sequence[str]) -> str:
    """Returns the PromQL for the metrics that the rules use, without the labels that nothing reads."""
    matchers = ",".join(filter(None, (f'__name__=~"{_USED}"', series.strip()[1:-1].strip())))
    return f"max by ({','.join((*_LABELS, *node_labels))}) ({{{matchers}}})"


def parse_health_answer(answer: bytes, node_of: NodeOf) -> list[Reading]:
    return _readings(parse_answer(answer), node_of)


def _readings(samples: Sequence[Sample], node_of: NodeOf) -> list[Reading]:
    parsers = (_dcgm_readings, _amd_readings, _infiniband_readings)
    return [reading for parse in parsers for reading in parse(samples, node_of)]
