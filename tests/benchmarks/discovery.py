"""CPU time of one pass of discovery over 1,250 nodes: `python -m tests.benchmarks.discovery`."""

import statistics
import time

import msgspec

from spanloom_edge.backends.kubernetes.discovery import discover
from spanloom_edge.probes.wiring.common import matrix, place_nics
from spanloom_schemas.spec.edge import PROBE_ANNOTATION, Discovery, NodeReport
from spanloom_schemas.spec.hardware import Wiring
from tests.support.node_objects import H100, node, nvidia_gpu, rdma_nic, resource_slice

NAMES = [f"n{index}" for index in range(1250)]
OTHER_LABELS = {f"feature.node.kubernetes.io/cpu-{index}": "true" for index in range(140)}


def nodes(resources, annotations=None):
    places = (
        {f"fabric.topograph.run/tier-{t}": f"s{n // 32 ** (t + 1)}" for t in (0, 1)} for n in range(1250)
    )
    labels = (H100 | OTHER_LABELS | place for place in places)
    return [
        node(name, its, resources, annotations=annotations) for name, its in zip(NAMES, labels, strict=True)
    ]


def main():
    distances = matrix(8, lambda a, b: 4 * (a != b))
    nics = place_nics({f"mlx5_{n}": row for n, row in enumerate(distances)})
    wiring = Wiring(8, (tuple(range(8)),), (0,) * 8, ("0-55",) * 8, nics, matrix(8, max), distances)
    probed = {PROBE_ANNOTATION: msgspec.json.encode(NodeReport(wiring, "nvidia")).decode()}
    devices = {
        "gpu.nvidia.com": [nvidia_gpu(n, 16 * n + 1) for n in range(8)],
        "dra.net": [rdma_nic(f"mlx5_{n}", 16 * n + 2, n // 4) for n in range(8)],
    }
    slices = [resource_slice(its, driver, name) for name in NAMES for driver, its in devices.items()]
    for title, objects in {
        "device plugin": (nodes(None), []),
        "device plugin and probe": (nodes(None, probed), []),
        "DRA, 8 GPUs and 8 NICs a node": (nodes({}), slices),
    }.items():
        times_ms = []
        for _ in range(7):
            began_s = time.process_time()
            found = discover(*objects, Discovery())
            times_ms.append(1000 * (time.process_time() - began_s))
        print(f"{title}: {statistics.median(times_ms):.0f} ms for {len(found.access):,} nodes")


if __name__ == "__main__":
    main()
