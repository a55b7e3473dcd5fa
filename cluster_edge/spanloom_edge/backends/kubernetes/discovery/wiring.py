"""A node's wiring, from the best that each source has: its profile, the probe, DRA, then its model."""

from collections.abc import Sequence

from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.discovery.gpus import Gpus
from spanloom_edge.backends.kubernetes.discovery.models import described, short_name
from spanloom_edge.backends.kubernetes.discovery.notes import Notebook
from spanloom_edge.backends.kubernetes.discovery.slices import NodeDevices, Published
from spanloom_edge.probes.wiring.common import all_known
from spanloom_schemas.spec.edge import MatchedProfile
from spanloom_schemas.spec.hardware import Nic, Wiring


def find_wiring(
    node: str,
    gpus: Gpus,
    devices: NodeDevices,
    probed: Wiring | None,
    stated: MatchedProfile | None,
    notebook: Notebook,
) -> Wiring:
    wiring = probed or Wiring(gpus.count)
    published = devices.gpus if gpus.claims else ()
    if wiring.numa is None and published:
        wiring = replace(wiring, numa=all_known(_numa_of(gpu, devices.nics) for gpu in published))
    if devices.nics:  # only these can be claimed
        wiring = replace(wiring, nics=_published_nics(devices.nics, published, wiring))
    if stated is not None:
        wiring = _as_stated(wiring, stated)
    if wiring.islands is None and gpus.count > 1:
        if not described(gpus.product).linked:
            notebook.add("wiring_unknown", node)
            return wiring
        notebook.add("wiring_assumed", node, detail=short_name(gpus.product))
        return replace(wiring, islands=(tuple(range(gpus.count)),))
    return wiring


def _numa_of(gpu: Published, nics: Sequence[Published]) -> int | None:
    beside = (nic.numa for nic in nics if gpu.pcie_root and nic.pcie_root == gpu.pcie_root)
    return next(beside, None) if gpu.numa is None else gpu.numa


def _published_nics(nics: Sequence[Published], gpus: Sequence[Published], wiring: Wiring) -> tuple[Nic, ...]:
    by_name = {nic.text("rdmaDevice")[:253]: nic for nic in nics}
    if probed := tuple(nic for nic in wiring.nics if nic.name in by_name):
        return probed
    nearest: dict[str, list[int]] = {name: [] for name in by_name}
    for gpu in range(wiring.gpus):
        root, numa = gpus[gpu].pcie_root if gpus else None, wiring.numa[gpu] if wiring.numa else None
        on_root = [name for name, nic in by_name.items() if root and nic.pcie_root == root]
        on_socket = [name for name, nic in by_name.items() if numa is not None and nic.numa == numa]
        for name in on_root or on_socket or by_name:
            nearest[name].append(gpu)
    return tuple(Nic(name, tuple(its_gpus)) for name, its_gpus in nearest.items())


def _as_stated(wiring: Wiring, stated: MatchedProfile) -> Wiring:
    if stated.islands is not None:
        islands = sorted(tuple(sorted(island)) for island in stated.islands if len(island) > 1)
        wiring = replace(wiring, islands=tuple(islands), fast_links=None)
    if stated.numa is not None:
        wiring = replace(wiring, numa=stated.numa)
    if stated.nics is not None:
        wiring = replace(wiring, nics=tuple(Nic(nic.name, tuple(sorted({*nic.gpus}))) for nic in stated.nics))
    return wiring
