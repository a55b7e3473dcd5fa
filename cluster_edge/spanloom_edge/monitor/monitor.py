"""Runs the health sources on a schedule, reports the changes, and answers the gateway's health requests."""

import asyncio
import itertools
import logging
import math
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import aiohttp
import msgspec
from msgspec.structs import replace
from nats.aio.client import Client
from nats.aio.subscription import Subscription

from spanloom_edge.core.health.cluster import ClusterHealth, CrashedRun
from spanloom_edge.core.health.readings import Reading
from spanloom_edge.core.health.rules import Verdict
from spanloom_edge.monitor import echo
from spanloom_edge.monitor.fetch import Fetcher
from spanloom_edge.monitor.freshness import Freshness, lag_of
from spanloom_edge.monitor.names import node_named, nodes_by_address
from spanloom_edge.monitor.sources import SourceStats, nodes_of, read_health
from spanloom_edge.monitor.spine import SpineMonitor
from spanloom_edge.probes.health import node_conditions
from spanloom_schemas.errors import InputError
from spanloom_schemas.log import packing
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory, SpineLink
from spanloom_schemas.spec.telemetry import Source, Telemetry
from spanloom_schemas.wire.assignments import Gang
from spanloom_schemas.wire.monitor import Fault, MonitorReply, MonitorRequest, Target

_log = logging.getLogger(__name__)

_MAX_CONCURRENT_READS = 32  # of each source
_SETTLED_AFTER_S = 5  # by when a report is in the gateway's state, unless it was lost
_MAX_DEVICES_BYTES = MAX_MESSAGE_BYTES // 2
_MAX_CRASH_DELAY_S = 900  # after a fault; PyTorch gives a collective ten minutes
_EPOCH_S = time.time() - time.monotonic()


def _now_s() -> float:
    """Returns Unix time that is unaffected by later changes to the system clock."""
    return _EPOCH_S + time.monotonic()


class Monitor:
    """A cluster's health monitor. It follows changes to the inventory, but not to links or telemetry."""

    def __init__(
        self, cluster: str, hardware: Callable[[], ClusterHardware], emit: Callable[[list[Observation]], None]
    ) -> None:
        self._cluster, self._hardware, self._emit = cluster, hardware, emit
        self._telemetry = telemetry = hardware().telemetry or Telemetry()
        self._health = ClusterHealth(cluster, telemetry)
        self._spine = SpineMonitor(cluster, telemetry, hardware().links, _now_s)
        self._sources = [
            (source, SourceStats(cluster, f"sources[{index}]"))
            for index, source in enumerate(telemetry.sources)
        ]
        self._freshness = {
            stats: Freshness(telemetry, lag_of(source, telemetry)) for source, stats in self._sources
        }
        self._node_of_address: dict[str, str] = {}
        self._echo_stats = SourceStats(cluster, "probe_listen")
        self._inventory: Inventory | None = None
        self._conditions: dict[str, Reading] = {}
        self._reported_s = -math.inf

    async def run(self) -> None:
        """Reads the sources until cancelled, whether or not NATS is connected."""
        # Each source bounds its own reads, and a shared pool would let a slow one starve the rest.
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
        async with http, asyncio.TaskGroup() as group:
            fetcher = Fetcher(http, self._telemetry)
            if address := self._telemetry.probe_listen:
                group.create_task(echo.serve(address, self._echo_stats, self._telemetry.every_s))
            group.create_task(self._repeat(self._review_conditions))
            group.create_task(self._repeat(partial(self._read_links, fetcher)))
            for source, stats in self._sources:
                # A kernel log names PCI addresses, which the other sources must first tie to GPUs.
                delay_s = self._telemetry.every_s if source.format == "kernel" else 0
                group.create_task(self._repeat(partial(self._read_source, fetcher, source, stats), delay_s))

    async def serve(self, client: Client, requests: Subscription) -> None:
        """Answers the requests that arrive on a subscription to the cluster's monitor subject."""
        async for message in requests.messages:
            try:
                request = msgspec.json.decode(packing.unpack(message.data), type=MonitorRequest)
            except (ValueError, RecursionError, zlib.error) as error:
                _log.warning("edge %s skips a malformed request about health: %s", self._cluster, error)
                reply = MonitorReply(error=f"malformed request: {error}")
            else:
                reply = self._answer(request)
            if message.reply:
                await client.publish(message.reply, msgspec.json.encode(reply))

    def note_conditions(self, node: str, conditions: list[dict[str, Any]]) -> None:
        """Records a Kubernetes node's `status.conditions`, as the API gives them."""
        self._follow_inventory()
        self._conditions[node] = reading = node_conditions.parse(conditions, node)
        self._report(self._health.observe("conditions", [reading], _now_s()))

    def note_identities(
        self, addresses: Mapping[str, Sequence[str]], uuids: Mapping[str, Sequence[str]]
    ) -> None:
        """Records each node's addresses, and the UUIDs of its GPUs in order, by which readings name them."""
        self._follow_inventory()
        self._node_of_address = nodes_by_address(addresses)
        for name in uuids.keys() & self._health.nodes.keys():
            self._health.nodes[name].roster.set_uuids(uuids[name])

    def examine(self, run: CrashedRun) -> Verdict | None:
        """Returns the verdict on a run's hardware, or None until it is in. Times are `time.monotonic`'s."""
        gang, now_s = run.gang, _now_s()
        run = replace(run, began_s=_EPOCH_S + run.began_s, ended_s=_EPOCH_S + run.ended_s)
        verdict = self._health.fault_under(
            run, max(run.began_s, min(run.ended_s, now_s) - _MAX_CRASH_DELAY_S)
        )
        if verdict.drains:
            return verdict
        placed = gang.placed
        nodes = [node for node, at in zip(placed.nodes, placed.devices, strict=True) if gang.devices[at].gpus]
        peers = self._telemetry.links if len(placed.workers) < gang.workers else {}
        awaited = [(self._spine.freshness, peers), *((each, nodes) for each in self._freshness.values())]
        return None if any(each.is_awaited(names, run.ended_s, now_s) for each, names in awaited) else verdict

    def is_idle(self, gang: Gang, is_advisory: bool) -> bool:
        return self._health.is_idle(gang, is_advisory, _now_s())

    def links(self) -> tuple[SpineLink, ...]:
        """Returns the links as last reported, for a repeated hardware report."""
        return self._spine.links

    async def _repeat(self, step: Callable[[], Awaitable[None]], delay_s: float = 0) -> None:
        while True:
            await asyncio.sleep(delay_s)
            due_s = _now_s() + self._telemetry.every_s
            self._follow_inventory()
            await step()
            delay_s = due_s - _now_s()

    async def _review_conditions(self) -> None:
        """Records the node conditions again, since a verdict depends on how long a condition lasts."""
        self._report(self._health.observe("conditions", self._conditions.values(), _now_s()))

    async def _read_links(self, fetcher: Fetcher) -> None:
        self._report(await self._spine.read(fetcher))

    async def _read_source(self, fetcher: Fetcher, source: Source, stats: SourceStats) -> None:
        nodes: Sequence[str | None] = nodes_of(source, self._health.nodes) if source.is_per_node else [None]
        stats.keep_only(nodes)
        waiting = iter(nodes)

        async def read_some() -> None:
            for node in waiting:
                with stats.count_read(node):
                    await self._read_once(fetcher, source, stats, node)

        async with asyncio.TaskGroup() as group:
            for _ in nodes[:_MAX_CONCURRENT_READS]:
                group.create_task(read_some())

    async def _read_once(
        self, fetcher: Fetcher, source: Source, stats: SourceStats, node: str | None
    ) -> None:
        telemetry, health, began_s = self._telemetry, self._health, _now_s()
        node_of = partial(node_named, telemetry.node_labels, health.nodes, self._node_of_address)
        readings = await read_health(fetcher, telemetry, source, node, node_of)
        self._follow_inventory()
        if node is None:
            stats.count_unmatched(readings, health.nodes)
        if node and source.format == "kernel":
            self._report(health.observe_kernel(node, readings, _now_s()))
        else:
            self._report(health.observe(stats.name, readings, _now_s()))
        covered = health.nodes.keys() & {node, *(reading.node for reading in readings)}
        self._freshness[stats].read_s |= dict.fromkeys(covered, began_s)

    def _follow_inventory(self) -> None:
        if (inventory := self._hardware().inventory) is not self._inventory:
            self._inventory, before = inventory, self._health.nodes
            self._health.set_inventory(inventory, _now_s())
            for name in before.keys() - self._health.nodes.keys():
                self._conditions.pop(name, None)
                for freshness in self._freshness.values():
                    freshness.read_s.pop(name, None)

    def _report(self, observations: Sequence[Observation]) -> None:
        if observations:
            self._reported_s = _now_s()
            self._emit(list(observations))

    def _answer(self, request: MonitorRequest) -> MonitorReply:
        self._follow_inventory()
        logged, settled = request.logged, _now_s() - self._reported_s > _SETTLED_AFTER_S
        self._report(self._health.reconcile([*logged.verdicts, *logged.nics], settled=settled))
        self._spine.note_reserved(logged.reserved_gbps)
        if settled:
            self._report(self._spine.reconcile(logged.links))
        try:
            if target := request.inject or request.repair:
                self._report(self._inject_or_repair(target, request.actor))
        except InputError as error:
            return MonitorReply(error=str(error))
        return self._status()

    def _inject_or_repair(self, target: Target, actor: str) -> Sequence[Observation]:
        fault = target if isinstance(target, Fault) else None
        _log.info("edge %s: %s %s %s", self._cluster, actor, "injects" if fault else "repairs", target)
        if target.spine:
            peer = target.spine[target.spine[0] == self._cluster]
            return self._spine.inject(peer, fault.gbps if fault else None)
        node, device = target.node or "", target.nic or target.gpu
        if fault:
            return self._health.inject(node, device, fault.health, actor, _now_s())
        return self._health.repair(node, device, _now_s())

    def _status(self) -> MonitorReply:
        devices = list(self._health.stale_gpus(self._watched(), _now_s()))
        sizes = itertools.accumulate(len(msgspec.json.encode(device)) + 1 for device in devices)
        fit = sum(size <= _MAX_DEVICES_BYTES for size in sizes)
        counters = [counter for _, counter in self._sources] + list(self._spine.stats.values())
        if self._telemetry.probe_listen:
            counters.append(self._echo_stats)
        sources = [counter.view() for counter in counters]
        return MonitorReply(devices[:fit], len(devices) - fit, sources, self._spine.stepped_s)

    def _watched(self) -> Iterator[str]:
        """Yields the nodes whose GPUs some source should measure."""
        sources = (source for source, _ in self._sources if source.format != "kernel")
        covered = {name for source in sources for name in nodes_of(source, self._health.nodes)}
        return (name for name in self._health.nodes if name in covered)
