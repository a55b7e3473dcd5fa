"""Everything about one node that does not depend on the others."""

from fnmatch import fnmatchcase
from functools import lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.discovery.found import Access
from spanloom_edge.backends.kubernetes.discovery.gpus import Gpus, find_gpus
from spanloom_edge.backends.kubernetes.discovery.models import described, nominal_hbm_gib, short_name
from spanloom_edge.backends.kubernetes.discovery.notes import Notebook
from spanloom_edge.backends.kubernetes.discovery.objects import Node, Taint
from spanloom_edge.backends.kubernetes.discovery.slices import NodeDevices, nic_claims
from spanloom_edge.backends.kubernetes.discovery.virtuality import find_machine
from spanloom_edge.backends.kubernetes.discovery.wiring import find_wiring
from spanloom_schemas.spec.edge import PROBE_ANNOTATION, Discovery, MatchedProfile, NodeReport, Toleration
from spanloom_schemas.spec.hardware import Profile, Wiring
from spanloom_schemas.values import from_milli

_MOST = 10**9  # of any figure; the log refuses an inventory with one that is absurd
_SEPARATORS = str.maketrans(" _", "--")
_decode_report = msgspec.json.Decoder(NodeReport).decode


class Machine(Struct, frozen=True):
    profile: Profile
    access: Access
    uuids: tuple[str, ...]
    closed: str | None


def read_machine(node: Node, devices: NodeDevices, config: Discovery, notebook: Notebook) -> Machine:
    name = node.metadata.name
    report = _read_report(node, notebook)
    probed = report.machine if report else None  # true even if its GPUs are out of date
    gpus = find_gpus(node, devices, report, notebook)
    if report is not None and not _is_about(report, gpus, devices):
        if gpus.count:
            notebook.add("probe_ignored", name, detail="it lists other GPUs than Kubernetes does")
        report = None
    stated = _matching_profile(node, gpus, config)
    if stated and stated.model and gpus.count and not gpus.product:
        gpus = replace(gpus, product=stated.model)
    wiring = find_wiring(name, gpus, devices, report.wiring if report else None, stated, notebook)
    profile = _profile(node, gpus, wiring, report.nic_gbps if report else 0)
    if stated is not None:
        profile = _overridden(profile, stated)
    known = find_machine(node, stated.machine if stated else None, probed, notebook)
    profile = replace(profile, machine=known or config.machine)
    if gpus.count and not profile.model:
        profile = replace(profile, model=f"{gpus.vendor}-gpu")
        notebook.add("model_unknown", name, detail=profile.model)
    access = _access(node, gpus, devices, wiring, config)
    if wiring.nics and not profile.nic_gbps:
        notebook.add("nic_speed_unknown", name)
    if access.rdma_resources and not wiring.nics:
        notebook.add("nics_unnamed", name, detail=min(access.rdma_resources))
    published = gpus.claims.values if gpus.claims and gpus.claims.attribute == "uuid" else ()
    closed = _why_closed(node, config) or gpus.closed or devices.unusable
    return Machine(profile, access, published or (report.uuids if report else ()), closed)


def _read_report(node: Node, notebook: Notebook) -> NodeReport | None:
    text = node.metadata.annotations.get(PROBE_ANNOTATION)
    try:
        return None if text is None else _decode_report(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        notebook.add("probe_ignored", node.metadata.name, detail="it cannot be read")
        return None


def _is_about(report: NodeReport, gpus: Gpus, devices: NodeDevices) -> bool:
    """Whether the report numbers the same GPUs in the same order."""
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
    """A label has `-` or `_` where a driver has a space."""
    return fnmatchcase(name.casefold().translate(_SEPARATORS), pattern.casefold().translate(_SEPARATORS))


def _profile(node: Node, gpus: Gpus, wiring: Wiring, nic_gbps: float) -> Profile:
    return Profile(
        wiring,
        gpus.vendor,
        short_name(gpus.product),
        gpu_cores=min(gpus.cores, _MOST) or described(gpus.product).cores,
        hbm_gib=min(nominal_hbm_gib(gpus.product, gpus.hbm_mib), _MOST),
        cpus=from_milli(round(min(node.allocatable("cpu"), _MOST) * 1000)),
        # Whole GiB, because like nodes differ by a few pages and should still share a profile.
        memory_gib=min(int(node.allocatable("memory")) // 2**30, _MOST),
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
        if node.allocatable(resource) >= 1 and any(_matches(resource, each) for each in config.rdma_resources)
    }
    published = {nic.text("rdmaDevice"): nic for nic in devices.nics}
    nics = [published[nic.name] for nic in wiring.nics if nic.name in published]
    return Access(
        gpus.resource, gpus.claims, rdma, nic_claims(nics) if len(nics) == len(wiring.nics) else None
    )


def _why_closed(node: Node, config: Discovery) -> str | None:
    if node.metadata.deletion_timestamp:
        return "it is being deleted"
    if node.spec.unschedulable:
        return "it is cordoned"
    if not any(each.type == "Ready" and each.status == "True" for each in node.status.conditions):
        return "it is not ready"
    blocking = (
        f"{taint.key}:{taint.effect}"
        for taint in node.spec.taints
        if taint.effect != "PreferNoSchedule" and not any(_tolerates(t, taint) for t in config.tolerations)
    )
    first = min(blocking, default=None)
    return first and f"it has the taint {first}"


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.key in ("", taint.key)
        and toleration.effect in (None, taint.effect)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )
