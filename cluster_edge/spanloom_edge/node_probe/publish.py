"""Publishes a node's report as an annotation on its Node, which the edge already watches."""

import asyncio
import logging
from pathlib import Path

import msgspec

from spanloom_edge.backends.kubernetes.client.api import ApiError, connect
from spanloom_edge.node_probe.report import ProbeError, collect_report
from spanloom_schemas.errors import count
from spanloom_schemas.spec.edge import PROBE_ANNOTATION

_log = logging.getLogger(__name__)

_REPORT_EVERY_S = 300
_RETRY_S = 15  # the driver often comes up after the probe


async def publish_forever(node: str, sysfs: Path, kubeconfig: Path | None) -> None:
    """Writes the report periodically until cancelled. It may not read Nodes, so it never compares first."""
    last_message = ""
    async with connect(kubeconfig) as api:
        while True:
            try:
                report = await asyncio.to_thread(collect_report, sysfs)
                annotations = {PROBE_ANNOTATION: msgspec.json.encode(report).decode()}
                await api.call("PATCH", f"/api/v1/nodes/{node}", {"metadata": {"annotations": annotations}})
            except (ProbeError, ApiError) as error:
                level, message, pause_s = logging.WARNING, f"keeps its last report: {error}", _RETRY_S
            else:
                message = (
                    f"has {count(report.wiring.gpus, 'GPU')} and {count(len(report.wiring.nics), 'NIC')}"
                )
                level, pause_s = logging.INFO, _REPORT_EVERY_S
            if message != last_message:
                last_message = message
                _log.log(level, "node %s %s", node, message)
            await asyncio.sleep(pause_s)
