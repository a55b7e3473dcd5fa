"""Any mix of the exporters' metrics: as scraped, or as Prometheus answers a query."""

import re
from collections.abc import Sequence

import msgspec

from spanloom_edge.core.health.readings import Reading
from spanloom_edge.probes import amd_exporter, dcgm, infiniband
from spanloom_edge.probes.metrics import NodeOf, Sample, parse_samples
from spanloom_schemas.errors import InputError

_NAMES = "|".join((dcgm.NAMES, amd_exporter.NAMES, infiniband.NAMES))
_JUDGED = "|".join((dcgm.JUDGED, amd_exporter.JUDGED, infiniband.JUDGED))
_LABELS = ("__name__", *dcgm.LABELS, *amd_exporter.LABELS, *infiniband.LABELS)
_ANY_LINE = re.compile(rf"(?:{_NAMES})\s*(?:\{{|\Z)")
_JUDGED_LINE = re.compile(rf"(?:{_JUDGED})\b")

SIGNATURE = re.compile(rf"(?m)^[ \t]*(?:{_NAMES})[ \t]*\{{")


class _Series(msgspec.Struct, frozen=True):
    metric: dict[str, str]
    value: tuple[float, str]


class _Data(msgspec.Struct, frozen=True, rename="camel"):
    result_type: str
    result: msgspec.Raw


class _Answer(msgspec.Struct, frozen=True):
    data: _Data


def parse_dump(text: str, node_of: NodeOf) -> list[Reading]:
    """Any metric of a GPU shows that it is there."""
    return _readings(parse_samples(text, _ANY_LINE), node_of)


def parse_scrape(text: str, node_of: NodeOf) -> list[Reading]:
    """Only the metrics that the rules use."""
    if text and not text.endswith("\n"):
        raise InputError("the scrape is cut short: its last line has no end")
    return _readings(parse_samples(text, _JUDGED_LINE), node_of)


def health_query(series: str, node_labels: Sequence[str]) -> str:
    """Leaves out the labels that nothing reads, which are most of an answer."""
    matchers = ",".join(filter(None, (f'__name__=~"{_JUDGED}"', series.strip()[1:-1].strip())))
    return f"max by ({','.join((*_LABELS, *node_labels))}) ({{{matchers}}})"


def parse_health_answer(answer: bytes, node_of: NodeOf) -> list[Reading]:
    return _readings(parse_answer(answer), node_of)


def parse_answer(answer: bytes) -> list[Sample]:
    """Prometheus's answer to an instant query."""
    try:
        data = msgspec.json.decode(answer, type=_Answer).data
        if data.result_type == "scalar":
            return [Sample("", {}, float(msgspec.json.decode(data.result, type=tuple[float, str])[1]))]
        vector = msgspec.json.decode(data.result, type=list[_Series])
        return [Sample(each.metric.get("__name__", ""), each.metric, float(each.value[1])) for each in vector]
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not Prometheus's answer to an instant query: {error}") from None


def _readings(samples: Sequence[Sample], node_of: NodeOf) -> list[Reading]:
    parsers = (dcgm.readings, amd_exporter.readings, infiniband.readings)
    return [reading for parse in parsers for reading in parse(samples, node_of)]
