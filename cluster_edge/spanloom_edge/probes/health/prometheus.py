"""Parses Prometheus's text format and query answers into samples."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from spanloom_edge.core.health.readings import Signal
from spanloom_edge.probes.text import filled_lines
from spanloom_schemas.errors import InputError

Labels = Mapping[str, str]
NodeOf = Callable[[Labels], str | None]

_SAMPLE = re.compile(r"(\w+)\s*(\{.*\}|(?=\s))\s*([^\s{}]+)(?:\s+-?[0-9.]+)?(?:\s+#.*)?")
_MAX_LINE = 16_384  # the library takes time in the square of a line's length
# DCGM says "blank" and "not supported" with the last few values of the field's type, and AMD with all ones.
_BLANK_32 = range(0x7FFFFFF0, 0x80000000)
_MIN_BLANK = 2**47
_TEMPERATURES = (Signal.TEMPERATURE, Signal.JUNCTION_TEMPERATURE, Signal.MEMORY_TEMPERATURE)
_MAX_TEMPERATURE_C = 250
_BUS = re.compile(r"([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.[0-7])?\Z")


class Sample(NamedTuple):
    name: str
    labels: Labels
    value: float

    @property
    def is_usable(self) -> bool:
        return 0 <= self.value < _MIN_BLANK and int(self.value) not in _BLANK_32  # NaN fails too


def parse_samples(text: str, names: re.Pattern[str]) -> list[Sample]:
    """Parses the lines that `names` matches, skipping other metrics and any pasted prompts."""
    samples = []
    for line in filled_lines(text):
        if not names.match(line.text):
            continue
        try:
            if len(line.text) > _MAX_LINE or not (parts := _SAMPLE.fullmatch(line.text)):
                raise ValueError
            samples.append(Sample(parts[1], _labels(parts[2]), float(parts[3])))
        except (ValueError, IndexError, KeyError):
            raise line.error('the sample is cut short or damaged; expected name{label="..."} 1') from None
    return samples


@lru_cache(maxsize=2**15)
def _labels(braces: str) -> Labels:
    """Parses a label set. It is cached, as the library is slow and a device's labels rarely change."""
    (family,) = text_string_to_metric_families(f"sample{braces} 0")
    return family.samples[0].labels


def values_of(samples: Iterable[Sample], signal_of: Callable[[str], Signal | None]) -> dict[Signal, float]:
    """Returns each signal's usable value. Where partitions or ports repeat a signal, the highest counts."""
    values: dict[Signal, float] = {}
    for sample in samples:
        signal = signal_of(sample.name)
        if (
            signal
            and sample.is_usable
            and not (signal in _TEMPERATURES and sample.value > _MAX_TEMPERATURE_C)
        ):
            values[signal] = max(sample.value, values.get(signal, 0))
    return values


def index_in(label: str) -> int | None:
    return int(label) if re.fullmatch("[0-9]{1,4}", label) else None


def bus_address(text: str) -> str | None:
    """Returns a PCI address in the form that the kernel's XID lines use."""
    found = _BUS.search(text.lower())
    return found[1] if found else None


class _Series(msgspec.Struct, frozen=True):
    metric: dict[str, str]
    value: tuple[float, str]


class _Data(msgspec.Struct, frozen=True, rename="camel"):
    result_type: str
    result: msgspec.Raw


class _Answer(msgspec.Struct, frozen=True):
    data: _Data


def parse_answer(answer: bytes) -> list[Sample]:
    """Parses Prometheus's answer to an instant query."""
    try:
        data = msgspec.json.decode(answer, type=_Answer).data
        if data.result_type == "scalar":
            return [Sample("", {}, float(msgspec.json.decode(data.result, type=tuple[float, str])[1]))]
        vector = msgspec.json.decode(data.result, type=list[_Series])
        return [Sample(row.metric.get("__name__", ""), row.metric, float(row.value[1])) for row in vector]
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not Prometheus's answer to an instant query: {error}") from None
