"""One read of a configured source: fetched, parsed, and found to say something."""

import asyncio
import functools
from collections.abc import Collection, Sequence

from spanloom_edge.core.health.readings import Reading
from spanloom_edge.monitor.fetch import Fetcher, ReadError
from spanloom_edge.probes import kernel_log, nvidia_smi_query
from spanloom_edge.probes.health import exporters
from spanloom_edge.probes.metrics import Labels, NodeOf
from spanloom_schemas import hostlist
from spanloom_schemas.spec.telemetry import NODE_PLACEHOLDER, Source, Telemetry


def nodes_of(source: Source, known: Collection[str]) -> list[str]:
    """Those in the inventory that it covers."""
    return [name for name in hostlist.expand(source.nodes) if name in known] if source.nodes else list(known)


async def read_health(
    fetcher: Fetcher, telemetry: Telemetry, source: Source, node: str | None, known: Collection[str]
) -> list[Reading]:
    """`node` is None for a source that is read once for all."""
    node_of: NodeOf = functools.partial(_named_node, telemetry.node_labels, known)
    data = await _fetch(fetcher, telemetry, source, node or "")
    # In a thread, since a large cluster's answer would hold up the heartbeats.
    readings = await asyncio.to_thread(_parse, source, data, node, (lambda _: node) if node else node_of)
    if source.format == "kernel":  # where no news is good news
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
    samples = exporters.parse_answer(await fetcher.query(telemetry.prometheus, query))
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
        most_age_s = None if source.format == "kernel" else telemetry.stale_after_s
        return await fetcher.file(source.file.replace(NODE_PLACEHOLDER, node), most_age_s)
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
    """The first label that names a node, perhaps with a port or a domain."""
    for value in filter(None, map(labels.get, keys)):
        host = value.rpartition(":")[0] or value
        for name in (value, host, host.partition(".")[0]):
            if name in known:
                return name
    return None
