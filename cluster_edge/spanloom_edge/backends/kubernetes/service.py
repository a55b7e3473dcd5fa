"""The entry point of a Kubernetes edge. Whenever it wins the Lease, it rebuilds its state from its pods."""

import asyncio
import logging
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from spanloom_edge.backends.kubernetes.backend import KubernetesBackend
from spanloom_edge.backends.kubernetes.cache import ClusterCache
from spanloom_edge.backends.kubernetes.client.api import Api, connect
from spanloom_edge.backends.kubernetes.controllers.context import Context
from spanloom_edge.backends.kubernetes.controllers.nodes import NodeReporter
from spanloom_edge.backends.kubernetes.front_door.store import Store
from spanloom_edge.backends.kubernetes.lease import LeaderElection
from spanloom_edge.backends.kubernetes.writer import Writer
from spanloom_edge.runtime.edge import Edge
from spanloom_edge.runtime.logs.store import LogStore
from spanloom_schemas.errors import count
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.spec.hardware import ClusterHardware, SpineLink
from spanloom_schemas.wire.subjects import Subjects

_log = logging.getLogger(__name__)


async def run_kubernetes_edge(
    config: EdgeConfig, *, nats_url: str, kubeconfig: Path | None, data: Path
) -> None:
    """Runs the edge until cancelled, standing by while another holds the Lease."""
    async with connect(kubeconfig) as api:
        if config.mode == "observe":
            await _serve(api, config, nats_url, data, election=None)
            return
        election = LeaderElection(api, config.lease)
        try:
            while True:
                await election.acquire()
                await _until_one_ends(election.keep(), _serve(api, config, nats_url, data, election))
                _log.warning(
                    "edge %s could not renew its Lease, so it stands by. Its pods run on.", config.cluster
                )
        finally:
            await election.release()


async def _serve(
    api: Api, config: EdgeConfig, nats_url: str, data: Path, election: LeaderElection | None
) -> None:
    cache = ClusterCache(api, config)
    store = Store(api, config.front_door) if config.front_door.namespaces and election else None

    async def run_when_synced() -> None:
        for informer in cache.informers:
            await informer.synced.wait()
        if store:  # or its running pods would not be adopted
            await store.pods.synced.wait()
        found = cache.rediscover()
        _log.info(
            "edge %s has found %s, in %s mode", config.cluster, count(len(cache.nodes), "node"), config.mode
        )
        links = tuple(SpineLink(link.peer, link.gbps, link.latency_us) for link in config.links)
        edge = Edge(
            Subjects(config.region), config.cluster, ClusterHardware(found.inventory, links, config.telemetry)
        )
        if election:
            election.attach(edge.core)
        writer = Writer(api, lambda: election is not None and election.is_held)
        logs = LogStore(data / "logs", edge.core.progressed, int(config.keep_logs_gib * 2**30))
        backend = KubernetesBackend(Context(config, api, cache, writer, edge.core, edge.emit), logs, store)
        if backend.door:
            edge.client_tasks.append(backend.door.submitter.run)
        reporter = NodeReporter(config, edge, cache, found, backend.booking_of, backend.gpus_in_slices)
        edge.on_assigned += backend.on_assigned, reporter.on_assigned
        await _until_one_ends(edge.serve(nats_url, backend), reporter.run(), backend.crashed())

    watches = [informer.run() for informer in cache.informers]
    watches += [informer.run() for informer in store.informers] if store else []
    await _until_one_ends(run_when_synced(), *watches)


async def _until_one_ends(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Runs the coroutines until one ends, then cancels the others and waits for their cleanup."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
