"""Keeps a node's report in an annotation on the Node, where the edge sees it with no further rights."""

import asyncio
import logging
from pathlib import Path

import msgspec

from spanloom_edge.backends.kubernetes.client.api import ApiError, connect
from spanloom_edge.node_probe.report import ProbeError, collect_report
from spanloom_schemas.spec.edge import PROBE_ANNOTATION

_log = logging.getLogger(__name__)

_SURVEY_EVERY_S = 300
_RETRY_S = 15  # the driver often comes up after the probe


async def publish_forever(node: str, sysfs: Path, kubeconfig: Path | None) -> None:
    """Runs until cancelled. It writes every time, since it may not read; an equal write changes nothing."""
    last_news = ""
    async with connect(kubeconfig) as api:
        while True:
            try:
                report = await asyncio.to_thread(collect_report, sysfs)
                annotations = {PROBE_ANNOTATION: msgspec.json.encode(report).decode()}
                await api.call("PATCH", f"/api/v1/nodes/{node}", {"metadata": {"annotations": annotations}})
            except (ProbeError, ApiError) as error:
                level, news, pause_s = logging.WARNING, f"keeps its last report: {error}", _RETRY_S
            else:
                news = f"has {report.wiring.gpus} GPUs and {len(report.wiring.nics)} NICs"
                level, pause_s = logging.INFO, _SURVEY_EVERY_S
            if news != last_news:
                last_news = news
                _log.log(level, "node %s %s", node, news)
            await asyncio.sleep(pause_s)
