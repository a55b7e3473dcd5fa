"""The edge of a Kubernetes cluster. Each time that it wins the Lease it begins afresh, from its pods."""

import asyncio
import logging
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from spanloom_edge.backends.kubernetes.backend import KubernetesBackend
from spanloom_edge.backends.kubernetes.client.api import Api, connect
from spanloom_edge.backends.kubernetes.cluster import Cluster
from spanloom_edge.backends.kubernetes.lease import Leadership
from spanloom_edge.backends.kubernetes.part import Surroundings
from spanloom_edge.backends.kubernetes.reporter import Reporter
from spanloom_edge.backends.kubernetes.writer import Writer
from spanloom_edge.runtime.edge import Edge
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.spec.hardware import ClusterHardware, SpineLink
from spanloom_schemas.wire.subjects import Subjects

_log = logging.getLogger(__name__)


async def run_kubernetes_edge(config: EdgeConfig, *, nats_url: str, kubeconfig: Path | None) -> None:
    """Runs until cancelled."""
    async with connect(kubeconfig) as api:
        if config.mode == "observe":
            await _serve(api, config, nats_url, leadership=None)
            return
        leadership = Leadership(api, config.lease)
        try:
            while True:
                await leadership.acquire()
                await _until_one_ends(leadership.keep(), _serve(api, config, nats_url, leadership))
                _log.warning(
                    "edge %s could not renew its Lease, so it stands by. Its pods run on.", config.cluster
                )
        finally:
            await leadership.release()


async def _serve(api: Api, config: EdgeConfig, nats_url: str, leadership: Leadership | None) -> None:
    cluster = Cluster(api, config)

    async def act() -> None:
        for mirror in cluster.mirrors:
            await mirror.listed.wait()
        found = cluster.survey()
        _log.info("edge %s has found %d nodes, and is %s", config.cluster, len(cluster.nodes), config.mode)
        links = tuple(SpineLink(link.peer, link.gbps, link.latency_us) for link in config.links)
        edge = Edge(
            Subjects(config.region), config.cluster, ClusterHardware(found.inventory, links, config.telemetry)
        )
        if leadership:
            leadership.attend(edge.core)
        writer = Writer(api, lambda: leadership is not None and leadership.is_held)
        backend = KubernetesBackend(api, Surroundings(config, cluster, writer, edge.core, edge.emit))
        reporter = Reporter(config, edge, cluster, found, backend.is_booked)
        edge.on_assigned += backend.notice_assignments, reporter.notice_assignments
        await _until_one_ends(edge.serve(nats_url, backend), reporter.run(), backend.crashed())

    await _until_one_ends(act(), *(mirror.run() for mirror in cluster.mirrors))


async def _until_one_ends(*works: Coroutine[Any, Any, None]) -> None:
    """The others are cancelled, and have cleaned up, before it returns."""
    tasks = list(map(asyncio.create_task, works))
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
