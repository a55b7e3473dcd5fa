"""The entry point of an edge that runs its workers as local processes."""

from pathlib import Path

from spanloom_edge.backends.local.backend import LocalBackend
from spanloom_edge.runtime.edge import Edge
from spanloom_schemas.spec.hardware import ClusterHardware
from spanloom_schemas.wire.subjects import Subjects


async def run_local_edge(
    *, nats_url: str, region: str, cluster: str, hardware: ClusterHardware, data: Path, max_processes: int
) -> None:
    """Runs the edge until cancelled, and then stops its workers."""
    edge = Edge(Subjects(region), cluster, hardware)
    await edge.serve(nats_url, LocalBackend(edge.core, edge.emit, hardware.inventory, data, max_processes))
