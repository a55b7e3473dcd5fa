"""Derives one node's profile: its GPUs, wiring and machine type, and whether it takes new work."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.discovery.gpus import Gpus, find_gpus
from spanloom_edge.backends.kubernetes.discovery.models import described, nominal_hbm_gib
from spanloom_edge.backends.kubernetes.discovery.objects import Node, Taint
from spanloom_edge.backends.kubernetes.discovery.results import Access, NoteCollector
from spanloom_edge.backends.kubernetes.discovery.slices import NodeDevices, PublishedDevice, nic_claims
from spanloom_edge.backends.kubernetes.discovery.topology import find_nvlink_domain
from spanloom_edge.probes.wiring.common import all_known
from spanloom_schemas.spec.edge import PROBE_ANNOTATION, Discovery, MatchedProfile, NodeReport, Toleration
from spanloom_schemas.spec.hardware import Machine, Nic, Profile, Wiring
from spanloom_schemas.spec.products import short_name
from spanloom_schemas.values import from_milli

_MAX_VALUE = 10**9  # of any figure; the log refuses an inventory with one that is absurd
_SEPARATORS = str.maketrans(" _", "--")
_decode_report = msgspec.json.Decoder(NodeReport).decode


class NodeHardware(Struct, frozen=True):
    profile: Profile
    access: Access
    uuids: tuple[str, ...]
    closed: str | None


def read_node(node: Node, devices: NodeDevices, config: Discovery, notes: NoteCollector) -> NodeHardware:
    name = node.metadata.name
    report = _read_report(node, notes)
    probed = report.machine if report else None  # true even if its GPUs are out of date
    gpus = find_gpus(node, devices, report, notes)
    if report is not None and not _describes(report, gpus, devices):
        if gpus.count:
            notes.add("probe_ignored", name, detail="it lists other GPUs than Kubernetes does")
        report = None
    stated = _matching_profile(node, gpus, config)
    if stated and stated.model and gpus.count and not gpus.product:
        gpus = replace(gpus, product=stated.model)
    wiring = _wiring(name, gpus, devices, report.wiring if report else None, stated, notes)
    profile = _profile(node, gpus, wiring, report.nic_gbps if report else 0)
    if stated is not None:
        profile = _overridden(profile, stated)
    known = _machine_type(node, stated.machine if stated else None, probed, notes)
    profile = replace(profile, machine=known or config.machine)
    if gpus.count and not profile.model:
        profile = replace(profile, model=f"{gpus.vendor}-gpu")
        notes.add("model_unknown", name, detail=profile.model)
    access = _access(node, gpus, devices, wiring, config)
    if wiring.nics and not profile.nic_gbps:
        notes.add("nic_speed_unknown", name)
    if access.rdma_resources and not wiring.nics:
        notes.add("nics_unnamed", name, detail=min(access.rdma_resources))
    published = gpus.claims.values if gpus.claims and gpus.claims.attribute == "uuid" else ()
    closed = _why_closed(node, config) or gpus.closed or devices.unusable
    return NodeHardware(profile, access, published or (report.uuids if report else ()), closed)


def _read_report(node: Node, notes: NoteCollector) -> NodeReport | None:
    text = node.metadata.annotations.get(PROBE_ANNOTATION)
    try:
        return None if text is None else _decode_report(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        notes.add("probe_ignored", node.metadata.name, detail="it cannot be read")
        return None


def _describes(report: NodeReport, gpus: Gpus, devices: NodeDevices) -> bool:
    """Returns whether the probe's report lists the same GPUs as Kubernetes, in the same order."""
    addresses = tuple(gpu.address for gpu in devices.gpus)
    comparable = gpus.claims and report.pci_addresses and all(addresses)
    return report.wiring.gpus == gpus.count and (not comparable or addresses == report.pci_addresses)


def _matching_profile(node: Node, gpus: Gpus, config: Discovery) -> MatchedProfile | None:
    names = (gpus.product, node.metadata.labels.get("node.kubernetes.io/instance-type", ""))
    for _, profile in sorted(config.profiles.items()):  # Helm does not keep the order of keys
        fits = profile.gpus in (None, gpus.count) and profile.vendor in (None, gpus.vendor)
        if fits and any(_matches(name, pattern) for name in names if name for pattern in profile.matches):
            return profile
    return None


@lru_cache(maxsize=4096)
def _matches(name: str, pattern: str) -> bool:
    """Matches a name to a glob, ignoring case. A label has `-` or `_` where a driver has a space."""
    return fnmatchcase(name.casefold().translate(_SEPARATORS), pattern.casefold().translate(_SEPARATORS))


def _profile(node: Node, gpus: Gpus, wiring: Wiring, nic_gbps: float) -> Profile:
    return Profile(
        wiring,
        gpus.vendor,
        short_name(gpus.product),
        gpu_cores=min(gpus.cores, _MAX_VALUE) or described(gpus.product).cores,
        hbm_gib=min(nominal_hbm_gib(gpus.product, gpus.hbm_mib), _MAX_VALUE),
        cpus=from_milli(round(min(node.allocatable("cpu"), _MAX_VALUE) * 1000)),
        # Whole GiB, because like nodes differ by a few pages and should still share a profile.
        memory_gib=min(int(node.allocatable("memory")) // 2**30, _MAX_VALUE),
        nic_gbps=nic_gbps,
    )


def _overridden(profile: Profile, stated: MatchedProfile) -> Profile:
    of_gpus = ("model", "gpu_cores", "hbm_gib", "island_gbps") if profile.wiring.gpus else ()
    changes = {key: value for key in (*of_gpus, "nic_gbps") if (value := getattr(stated, key)) is not None}
    for key in ("cpus", "memory_gib"):
        if (value := getattr(stated, key)) is not None:
            changes[key] = min(value, getattr(profile, key))
    return replace(profile, **changes)


def _access(node: Node, gpus: Gpus, devices: NodeDevices, wiring: Wiring, config: Discovery) -> Access:
    rdma = {
        resource: int(node.allocatable(resource))
        for resource in sorted(node.status.allocatable)
        if node.allocatable(resource) >= 1 and any(_matches(resource, glob) for glob in config.rdma_resources)
    }
    nics = [devices.nics[nic.name] for nic in wiring.nics if nic.name in devices.nics]
    return Access(
        gpu_resource=gpus.resource,
        gpu_claims=gpus.claims,
        rdma_resources=rdma,
        nic_claims=nic_claims(nics) if len(nics) == len(wiring.nics) else None,
        missing_gpus=gpus.missing,
        tainted_gpus=devices.tainted_gpus if gpus.claims else (),
        nvlink_clique=find_nvlink_domain(node.metadata.labels, short_name(gpus.product))
        if devices.has_imex
        else None,
    )


def _why_closed(node: Node, config: Discovery) -> str | None:
    if node.metadata.deletion_timestamp:
        return "it is being deleted"
    if node.spec.unschedulable:
        return "it is cordoned"
    if not any(item.type == "Ready" and item.status == "True" for item in node.status.conditions):
        return "it is not ready"
    blocking = (
        f"{taint.key}:{taint.effect}"
        for taint in node.spec.taints
        if taint.effect != "PreferNoSchedule" and not any(_tolerates(t, taint) for t in config.tolerated)
    )
    first = min(blocking, default=None)
    return first and f"it has the taint {first}"


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.key in ("", taint.key)
        and toleration.effect in (None, taint.effect)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )


def _wiring(
    node: str,
    gpus: Gpus,
    devices: NodeDevices,
    probed: Wiring | None,
    stated: MatchedProfile | None,
    notes: NoteCollector,
) -> Wiring:
    """Returns the wiring from the first source with each fact: the profile, the probe, DRA, the model."""
    wiring = probed or Wiring(gpus.count)
    published = devices.gpus if gpus.claims else ()
    if wiring.numa is None and published:
        wiring = replace(wiring, numa=all_known(_numa_of(gpu, devices.nics.values()) for gpu in published))
    if devices.nics:  # only these can be claimed
        wiring = replace(wiring, nics=_published_nics(devices.nics, published, wiring))
    if stated is not None:
        wiring = _as_stated(wiring, stated)
    if wiring.islands is None and gpus.count > 1:
        if not described(gpus.product).linked:
            notes.add("wiring_unknown", node)
            return wiring
        notes.add("wiring_assumed", node, detail=short_name(gpus.product))
        return replace(wiring, islands=(tuple(range(gpus.count)),))
    return wiring


def _numa_of(gpu: PublishedDevice, nics: Iterable[PublishedDevice]) -> int | None:
    beside = (nic.numa for nic in nics if gpu.pcie_root and nic.pcie_root == gpu.pcie_root)
    return next(beside, None) if gpu.numa is None else gpu.numa


def _published_nics(
    by_name: Mapping[str, PublishedDevice], gpus: Sequence[PublishedDevice], wiring: Wiring
) -> tuple[Nic, ...]:
    if probed := tuple(nic for nic in wiring.nics if nic.name in by_name):
        return probed
    nearest: dict[str, list[int]] = {name: [] for name in by_name}
    for gpu in range(wiring.gpus):
        root, numa = gpus[gpu].pcie_root if gpus else None, wiring.numa[gpu] if wiring.numa else None
        on_root = [name for name, nic in by_name.items() if root and nic.pcie_root == root]
        on_socket = [name for name, nic in by_name.items() if numa is not None and nic.numa == numa]
        for name in on_root or on_socket or by_name:
            nearest[name].append(gpu)
    return tuple(Nic(name, tuple(indices)) for name, indices in nearest.items())


def _as_stated(wiring: Wiring, stated: MatchedProfile) -> Wiring:
    if stated.islands is not None:
        islands = sorted(tuple(sorted(island)) for island in stated.islands if len(island) > 1)
        wiring = replace(wiring, islands=tuple(islands), fast_links=None)
    if stated.numa is not None:
        wiring = replace(wiring, numa=stated.numa)
    if stated.nics is not None:
        wiring = replace(wiring, nics=tuple(Nic(nic.name, tuple(sorted({*nic.gpus}))) for nic in stated.nics))
    return wiring


_MACHINE_LABEL = "spanloom.io/machine"
_MACHINE_TYPES: dict[str, Machine] = {"bare_metal": "bare_metal", "virtual": "virtual"}
_FEATURES = "feature.node.kubernetes.io/"
_METAL_TYPE = re.compile(r"^BM\.|(^|[-.])metal($|[-.])")  # BM.GPU.H100.8, g4dn.metal, m7i.metal-24xl
_CLOUDS = ("aws:", "gce:", "azure:")  # whose nodes are virtual unless their type says otherwise


def _machine_type(
    node: Node, stated: Machine | None, probed: Machine | None, notes: NoteCollector
) -> Machine | None:
    labels = node.metadata.labels
    labelled = _MACHINE_TYPES.get(labels.get(_MACHINE_LABEL, ""))
    if _MACHINE_LABEL in labels and labelled is None:
        notes.add("machine_label_ignored", node.metadata.name)
    return labelled or stated or probed or _by_instance_type(node) or _by_features(labels)


def _by_instance_type(node: Node) -> Machine | None:
    kind = node.metadata.labels.get("node.kubernetes.io/instance-type", "")
    if _METAL_TYPE.search(kind):
        return "bare_metal"
    is_virtual = kind.startswith("VM.") or (kind and node.spec.provider_id.startswith(_CLOUDS))
    return "virtual" if is_virtual else None


def _by_features(labels: dict[str, str]) -> Machine | None:
    """Returns the machine type that the labels of Node Feature Discovery give."""
    if labels.get(f"{_FEATURES}cpu-cpuid.HYPERVISOR") == "true":
        return "virtual"
    hypervisor = labels.get(f"{_FEATURES}cpu-model.hypervisor")
    return None if hypervisor is None else "bare_metal" if hypervisor == "none" else "virtual"
