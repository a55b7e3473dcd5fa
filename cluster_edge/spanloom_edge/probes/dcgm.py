"""dcgm-exporter's metrics."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from spanloom_edge.core.health.readings import Reading, Signal
from spanloom_edge.probes.metrics import NodeOf, Sample, bus_address, index_in, values_of

NAMES = r"DCGM_(?:FI|EXP)_\w+"
LABELS = ("gpu", "pci_bus_id", "GPU_I_ID")

# Where two names have one signal, DCGM has renamed the field.
SIGNALS = {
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
}
JUDGED = "|".join(SIGNALS)


def readings(samples: Iterable[Sample], node_of: NodeOf) -> Iterator[Reading]:
    """One for each physical GPU: MIG instances and pods repeat its rows."""
    gpus: defaultdict[tuple[str | None, str], list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.name.startswith("DCGM_") and "gpu" in sample.labels:
            gpus[node_of(sample.labels), sample.labels["gpu"]].append(sample)
    for (node, label), rows in gpus.items():
        if (index := index_in(label)) is None:
            continue
        values, usable = values_of(rows, SIGNALS.get), any(row.is_usable for row in rows)
        values.pop(Signal.XID, None)  # the highest code is not the worst
        bus = bus_address(rows[0].labels.get("pci_bus_id", ""))
        yield Reading(node, index, values, _last_xids(rows), bus=bus, usable=usable)


def _last_xids(rows: Iterable[Sample]) -> tuple[int, ...] | None:
    """No series means none, since the exporter leaves it out until there has been an XID."""
    series = [row for row in rows if SIGNALS.get(row.name) is Signal.XID]
    codes = tuple(int(row.value) for row in series if row.is_usable)
    return codes if codes or not series else None
