"""Reads one configured source: fetches it, parses it, and counts its failures."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from spanloom_edge.core.health.readings import Reading
from spanloom_edge.monitor.fetch import Fetcher, ReadError
from spanloom_edge.probes.health import exporters, kernel_log, nvidia_smi_query
from spanloom_edge.probes.health.prometheus import NodeOf, parse_answer
from spanloom_schemas import hostlist
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.telemetry import NODE_PLACEHOLDER, Source, Telemetry
from spanloom_schemas.wire.monitor import ReadFailure, SourceView


def nodes_of(source: Source, known: Collection[str]) -> list[str]:
    """Returns the nodes among `known` that the source covers."""
    return [name for name in hostlist.expand(source.nodes) if name in known] if source.nodes else list(known)


async def read_health(
    fetcher: Fetcher, telemetry: Telemetry, source: Source, node: str | None, node_of: NodeOf
) -> list[Reading]:
    """Reads a source for one node, or for all at once if `node` is None. Raises if nothing is usable."""
    data, status = await _fetch(fetcher, telemetry, source, node or "")
    # In a thread, since a large cluster's answer would hold up the heartbeats.
    readings = await asyncio.to_thread(_parse, source, data, status, node, node_of)
    if readings is None:
        assert source.command is not None
        raise ReadError("unreachable", f"{source.command[0]} exited with {status}")
    # An empty kernel log is a healthy one.
    if source.format != "kernel" and not any(reading.usable for reading in readings):
        raise ReadError("empty", "no usable reading of a GPU or a NIC; check the source and its `format`")
    return readings


async def read_number(fetcher: Fetcher, telemetry: Telemetry, query: str | float) -> float:
    if not isinstance(query, str):
        return query
    assert telemetry.prometheus is not None
    samples = parse_answer(await fetcher.query(telemetry.prometheus, query))
    if len(samples) > 1:
        raise ReadError("malformed", f"the query gives {len(samples)} series; wrap it in sum() or max()")
    if not samples or not samples[0].is_usable:
        raise ReadError(
            "empty", "the query gives no usable number; check its metric and labels in Prometheus"
        )
    return samples[0].value


async def _fetch(fetcher: Fetcher, telemetry: Telemetry, source: Source, node: str) -> tuple[bytes, int]:
    """Returns the source's bytes, and the exit status if it is a command."""
    if source.command:
        return await fetcher.command([word.replace(NODE_PLACEHOLDER, node) for word in source.command])
    if source.url:
        return await fetcher.url(source.url.replace(NODE_PLACEHOLDER, node)), 0
    if source.file:
        max_age_s = None if source.format == "kernel" else telemetry.stale_after_s
        return await fetcher.file(source.file.replace(NODE_PLACEHOLDER, node), max_age_s), 0
    assert telemetry.prometheus is not None
    assert source.series is not None
    query = exporters.health_query(source.series, telemetry.node_labels)
    return await fetcher.query(telemetry.prometheus, query), 0


def _parse(
    source: Source, data: bytes, status: int, node: str | None, node_of: NodeOf
) -> list[Reading] | None:
    """Returns None for a command that failed, whose output would pass for a clean log or a short listing."""
    if source.series:
        return exporters.parse_health_answer(data, node_of)
    text = data.decode(errors="replace")
    if source.format == "nvidia-smi":
        return nvidia_smi_query.parse_run(text, status, node)
    if status:
        return None
    if source.format == "kernel":
        return kernel_log.parse(text, node)
    return exporters.parse_scrape(text, (lambda _: node) if node else node_of)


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
        self._unmatched: list[str | None] = []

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

    def count_unmatched(self, readings: Sequence[Reading], known: Collection[str]) -> None:
        self._unmatched = [reading.node for reading in readings if reading.node not in known]
        if len(self._unmatched) == len(readings):
            raise ReadError("empty", "no label among `node_labels` has a node's name or address")

    def keep_only(self, nodes: Collection[str | None]) -> None:
        self._failing.intersection_update(nodes)

    def view(self) -> SourceView:
        failures, failing = dict(self._failures), len(self._failing)
        example = next((name[:_MAX_ERROR_LENGTH] for name in self._unmatched if name), None)
        return SourceView(
            self._cluster,
            self.name,
            self._reads,
            failures,
            failing,
            self._last_error,
            len(self._unmatched),
            example,
        )

    def _fail(self, node: str | None, kind: ReadFailure, cause: str) -> None:
        self._last_error = (f"{node}: {cause}" if node else cause)[:_MAX_ERROR_LENGTH]
        if not self._failing:
            _log.warning("edge %s cannot read %s: %s", self._cluster, self.name, self._last_error)
        self._failing.add(node)
        self._failures[kind] += 1
