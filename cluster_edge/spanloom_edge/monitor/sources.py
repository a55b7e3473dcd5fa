"""Reads one configured source: fetches it, parses it, and counts its failures."""

import asyncio
import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from spanloom_edge.core.health.readings import Reading
from spanloom_edge.monitor.fetch import Fetcher, ReadError
from spanloom_edge.probes.health import exporters, kernel_log, nvidia_smi_query
from spanloom_edge.probes.health.prometheus import Labels, NodeOf, parse_answer
from spanloom_schemas import hostlist
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.telemetry import NODE_PLACEHOLDER, Source, Telemetry
from spanloom_schemas.wire.monitor import ReadFailure, SourceView


def nodes_of(source: Source, known: Collection[str]) -> list[str]:
    """Returns the nodes among `known` that the source covers."""
    return [name for name in hostlist.expand(source.nodes) if name in known] if source.nodes else list(known)


async def read_health(
    fetcher: Fetcher, telemetry: Telemetry, source: Source, node: str | None, known: Collection[str]
) -> list[Reading]:
    """Reads a source for one node, or for all at once if `node` is None. Raises if nothing is usable."""
    node_of: NodeOf = functools.partial(_named_node, telemetry.node_labels, known)
    data = await _fetch(fetcher, telemetry, source, node or "")
    # In a thread, since a large cluster's answer would hold up the heartbeats.
    readings = await asyncio.to_thread(_parse, source, data, node, (lambda _: node) if node else node_of)
    if source.format == "kernel":  # an empty log is a healthy one
        return readings
    if not any(reading.usable for reading in readings):
        raise ReadError("empty", "no usable reading of a GPU or a NIC")
    if not any(reading.node for reading in readings):
        labels = ", ".join(telemetry.node_labels)
        raise ReadError("empty", f"none of the labels {labels} names a node; set `node_labels`")
    return readings


async def read_number(fetcher: Fetcher, telemetry: Telemetry, query: str | float) -> float:
    if not isinstance(query, str):
        return query
    assert telemetry.prometheus is not None
    samples = parse_answer(await fetcher.query(telemetry.prometheus, query))
    if len(samples) > 1:
        raise ReadError("malformed", f"the query gives {len(samples)} series; wrap it in sum() or max()")
    if not samples or not samples[0].is_usable:
        raise ReadError("empty", "the query gives no usable number")
    return samples[0].value


async def _fetch(fetcher: Fetcher, telemetry: Telemetry, source: Source, node: str) -> bytes:
    if source.url:
        return await fetcher.url(source.url.replace(NODE_PLACEHOLDER, node))
    if source.command:
        return await fetcher.command([word.replace(NODE_PLACEHOLDER, node) for word in source.command])
    if source.file:
        max_age_s = None if source.format == "kernel" else telemetry.stale_after_s
        return await fetcher.file(source.file.replace(NODE_PLACEHOLDER, node), max_age_s)
    assert telemetry.prometheus is not None
    assert source.series is not None
    query = exporters.health_query(source.series, telemetry.node_labels)
    return await fetcher.query(telemetry.prometheus, query)


def _parse(source: Source, data: bytes, node: str | None, node_of: NodeOf) -> list[Reading]:
    if source.series:
        return exporters.parse_health_answer(data, node_of)
    text = data.decode(errors="replace")
    if source.format == "metrics":
        return exporters.parse_scrape(text, node_of)
    return kernel_log.parse(text, node) if source.format == "kernel" else nvidia_smi_query.parse(text, node)


def _named_node(keys: Sequence[str], known: Collection[str], labels: Labels) -> str | None:
    """Returns the known node that the first matching label names, allowing for a port or a domain."""
    for value in filter(None, map(labels.get, keys)):
        host = value.rpartition(":")[0] or value
        for name in (value, host, host.partition(".")[0]):
            if name in known:
                return name
    return None


_log = logging.getLogger(__name__)

_MAX_ERROR_LENGTH = 400


class SourceStats:
    def __init__(self, cluster: str, name: str) -> None:
        self.name = name
        self._cluster = cluster
        self._reads = 0
        self._failures = Counter[ReadFailure]()
        self._failing: set[str | None] = set()
        self._last_error: str | None = None

    @contextlib.contextmanager
    def count_read(self, node: str | None = None) -> Iterator[None]:
        """Counts the block as one read, and records and suppresses its failure."""
        try:
            yield
        except ReadError as error:
            self._fail(node, error.kind, str(error))
        except InputError as error:
            self._fail(node, "malformed", str(error))
        else:
            self._failing.discard(node)
        self._reads += 1

    def keep_only(self, nodes: Collection[str | None]) -> None:
        self._failing.intersection_update(nodes)

    def view(self) -> SourceView:
        failures, failing = dict(self._failures), len(self._failing)
        return SourceView(self._cluster, self.name, self._reads, failures, failing, self._last_error)

    def _fail(self, node: str | None, kind: ReadFailure, cause: str) -> None:
        self._last_error = (f"{node}: {cause}" if node else cause)[:_MAX_ERROR_LENGTH]
        if not self._failing:
            _log.warning("edge %s cannot read %s: %s", self._cluster, self.name, self._last_error)
        self._failing.add(node)
        self._failures[kind] += 1
