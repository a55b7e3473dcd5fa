"""Parses `nvidia-smi -q -x`."""

import re
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from spanloom_edge.core.health.readings import Reading, Signal
from spanloom_edge.probes.health.prometheus import bus_address
from spanloom_edge.probes.text import line_at
from spanloom_schemas.errors import InputError

SIGNATURE = re.compile("<nvidia_smi_log>")

_END = "</nvidia_smi_log>"
_NUMBER = re.compile(r"(-?[0-9]{1,15})(?: [C%])?")
# By the ends of their tags, which begin with `clocks_event_reason` or `clocks_throttle_reason`.
_SLOWDOWN_BITS = {
    "hw_slowdown": 0x8,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
_SERVICE_FLAGS = (
    "gpu_reset_status/reset_required",
    "gpu_reset_status/drain_and_reset_recommended",
    "ecc_errors/aggregate/sram_threshold_exceeded",
)
_SERVICE_ACTIONS = ("Reset", "Reboot", "Drain and Reset", "GPU Reset", "Node Reboot")
_BROKEN = ("GPU is lost", "GPU requires reset")  # given in place of any value
# Drivers follow `GPU` with an address, an index or both.
_LOST = re.compile(r"Unable to \w+ the device handle for GPU ?(?:([0-9]{1,2}):\s+)?(\S*?):?(?:\s|\Z)")
_LEFT_THE_BUS = 15  # an exit status
_SSH_FAILED = 255


def parse(text: str, node: str | None) -> list[Reading]:
    """Returns a reading for each GPU, indexed by its place in the list and not by its minor number."""
    return [_reading(node, index, gpu) for index, gpu in enumerate(_root(text).findall("gpu"))]


def parse_run(text: str, status: int, node: str | None) -> list[Reading] | None:
    """Parses a run of the tool, which fails when a GPU does. Returns None if it tells nothing of the GPUs."""
    lost = [
        Reading(node, int(index) if index else None, {Signal.MISSING: 1}, bus=bus_address(address))
        for index, address in _LOST.findall(text)
    ]
    if status == _SSH_FAILED and not lost:
        return None
    try:
        listed = parse(text, node)
    except InputError:
        if not (status or lost):
            raise
        listed = []
    is_named = lost or any(reading.values.get(Signal.NEEDS_SERVICE) for reading in listed)
    if status == _LEFT_THE_BUS and not is_named:
        lost.append(Reading(node, None, {Signal.MISSING: 1}))
    return None if status and not (listed or lost) else listed + lost


def _root(text: str) -> Element:
    if (start := SIGNATURE.search(text)) is None:
        raise InputError("this is not the output of `nvidia-smi -q -x`", place="line 1")
    body, end, _ = text[start.start() :].partition(_END)
    try:
        return ElementTree.fromstring("\n" * (line_at(text, start.start()) - 1) + body + end)
    except (ParseError, DefusedXmlException, UnicodeError) as error:
        line = error.position[0] if isinstance(error, ParseError) else 1
        raise InputError("the XML is cut short or damaged", place=f"line {line}") from None


def _reading(node: str | None, index: int, gpu: Element) -> Reading:
    margin = _thermal_margin(gpu)
    found = {
        Signal.UNCORRECTED_ERRORS: _ecc_errors(gpu, "_uncorrectable", "double_bit/total"),
        Signal.CORRECTED_ERRORS: _ecc_errors(gpu, "_correctable", "single_bit/total"),
        Signal.REMAP_FAILED: {"Yes": 1, "No": 0}.get(_text(gpu, "remapped_rows/remapped_row_failure")),
        Signal.SLOWDOWN: _slowdown(gpu),
        Signal.THERMAL_MARGIN: margin,
        Signal.TEMPERATURE: _number(gpu, "temperature/gpu_temp") if margin is None else None,
        Signal.MEMORY_TEMPERATURE: _number(gpu, "temperature/memory_temp"),
        Signal.PCIE_REPLAYS: _number(gpu, "pci/replay_counter"),
        Signal.UTILIZATION: _number(gpu, "utilization/gpu_util"),
    }
    values: dict[Signal, float] = {signal: value for signal, value in found.items() if value is not None}
    needs_service = _needs_service(gpu)
    if values or needs_service:
        values[Signal.NEEDS_SERVICE] = needs_service
    bus, uuid = bus_address(gpu.get("id", "")), _text(gpu, "uuid")
    return Reading(
        node, index, values, bus=bus, uuid=uuid if uuid.startswith("GPU-") else None, usable=bool(values)
    )


def _ecc_errors(gpu: Element, kind: str, older_path: str) -> int | None:
    """Returns the volatile ECC count. The aggregate counts include errors that were repaired long ago."""
    paths = [older_path, *(item.tag for item in gpu.findall("ecc_errors/volatile/*") if kind in item.tag)]
    counts = [_number(gpu, f"ecc_errors/volatile/{path}") for path in paths]
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _slowdown(gpu: Element) -> int | None:
    reasons = (*gpu.findall("clocks_event_reasons/*"), *gpu.findall("clocks_throttle_reasons/*"))
    states = {item.tag.partition("_reason_")[2]: (item.text or "").strip() for item in reasons}
    if not {"Active", "Not Active"} & set(states.values()):
        return None
    return sum(bit for name, bit in _SLOWDOWN_BITS.items() if states.get(name) == "Active")


def _thermal_margin(gpu: Element) -> int | None:
    """Returns the degrees left before slowdown, which the tool reports directly from Hopper on."""
    for higher, lower in (
        ("gpu_temp_tlimit", "gpu_temp_slow_tlimit_threshold"),
        ("gpu_temp_slow_threshold", "gpu_temp"),
    ):
        high, low = _number(gpu, f"temperature/{higher}"), _number(gpu, f"temperature/{lower}")
        # Some drivers give a relative threshold under the absolute one's tag.
        if high is not None and low is not None and (high > 0 or "tlimit" in higher):
            return high - low
    return None


def _needs_service(gpu: Element) -> bool:
    return (
        any(_text(gpu, path) == "Yes" for path in _SERVICE_FLAGS)
        or _text(gpu, "gpu_recovery_action") in _SERVICE_ACTIONS
        or any(text.strip().strip("[]") in _BROKEN for text in gpu.itertext())
    )


def _text(gpu: Element, path: str) -> str:
    return gpu.findtext(path, "").strip()


def _number(gpu: Element, path: str) -> int | None:
    found = _NUMBER.fullmatch(_text(gpu, path))
    return int(found[1]) if found else None
