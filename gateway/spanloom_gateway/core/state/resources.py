"""Amounts of the resources that tenants are charged for, in thousandths, by the names that files use."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.topology.node import CLOSED, NO_HOST_RESOURCES, HostResources, NodeType
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.spec.hardware import Profile
from spanloom_schemas.values import to_milli

Amounts = dict[str, int]  # a resource that is not used has no entry

_MAX_PENDING = 32
_TYPE = attrgetter("type")


def amounts_of(written: Mapping[str, float]) -> Amounts:
    return {resource: to_milli(amount) for resource, amount in written.items()}


def gpu_amounts(profile: Profile, gpus: int) -> Amounts:
    per_gpu = {
        "gpus": 1000,
        f"gpus/{profile.model}": 1000,
        "gpu_cores": profile.gpu_cores * 1000,
        "hbm_gib": to_milli(profile.hbm_gib),
    }
    return {resource: amount * gpus for resource, amount in per_gpu.items() if amount and gpus}


def host_amounts(host: HostResources, count: int) -> Amounts:
    named = zip(("cpus", "memory_gib", "rdma_gbps"), host, strict=True)
    return {resource: amount * count for resource, amount in named if amount}


def add(total: Amounts, amounts: Amounts, times: int = 1) -> None:
    for resource, amount in amounts.items():
        if now := total.get(resource, 0) + amount * times:
            total[resource] = now
        else:
            total.pop(resource, None)


class Tally:
    """A sum that is seldom read. Gangs of one size share their charge, so until then it only counts those."""

    __slots__ = ("_pending", "_total")

    def __init__(self, total: Amounts | None = None) -> None:
        self._total = total or {}
        self._pending: dict[int, _Multiple] = {}  # by the amounts' identity

    def add(self, amounts: Amounts, times: int = 1) -> None:
        """The amounts must not be changed afterwards."""
        if multiple := self._pending.get(id(amounts)):
            multiple.times += times
            return
        if len(self._pending) >= _MAX_PENDING:
            self.total()
        self._pending[id(amounts)] = _Multiple(amounts, times)

    def total(self) -> Amounts:
        if self._pending:
            for multiple in self._pending.values():
                add(self._total, multiple.amounts, multiple.times)
            self._pending.clear()
        return self._total


@dataclass(slots=True)
class _Multiple:
    amounts: Amounts
    times: int


def charge_of(placement: Placement, footprint: Footprint) -> Amounts:
    """Returns what a tenant is charged for a gang with this placement. Gangs may share the result."""
    if len(footprint.nodes) == 1 and not placement.spine_gbps:
        (only,) = footprint.nodes.values()
        if len(kinds := {*map(_TYPE, only.nodes)}) == 1 and not only.hosts:
            return _uniform_charge(*kinds, only.gpu_count, only.host, len(only.nodes))
    charge: Amounts = {"spine_gbps": to_milli(placement.spine_gbps)} if placement.spine_gbps else {}
    gpus_per_worker = len(placement.devices[0].gpus)
    for allocation in footprint.nodes.values():
        if allocation.hosts:
            for node, gpus, host in allocation.workers():
                add(charge, host_amounts(host, 1) | _cached_gpu_amounts(node.type, gpus.bit_count()))
            continue
        if allocation.host is not NO_HOST_RESOURCES:
            add(charge, host_amounts(allocation.host, len(allocation.nodes)))
        types = [node.type for node in allocation.nodes]
        for node_type in dict.fromkeys(types):
            add(charge, _cached_gpu_amounts(node_type, gpus_per_worker * types.count(node_type)))
    return charge


@lru_cache(maxsize=4096)
def _uniform_charge(node_type: NodeType, gpus: int, host: HostResources, workers: int) -> Amounts:
    return host_amounts(host, workers) | gpu_amounts(node_type.profile, gpus)


@lru_cache(maxsize=4096)
def _cached_gpu_amounts(node_type: NodeType, gpus: int) -> Amounts:
    return gpu_amounts(node_type.profile, gpus)


@lru_cache(maxsize=4096)
def resources_of(demand: Demand) -> frozenset[str]:
    """Returns the names of the resources that the demand uses."""
    return frozenset(
        (*(("gpus", "gpu_cores", "hbm_gib") if demand.gpus else ()), *host_amounts(demand.host, 1))
    )


def healthy_capacity(federation: Federation) -> Amounts:
    """Returns the hardware as built, less what is faulty, closed to new work or used by others."""
    total: Amounts = {}
    for kind, count in federation.node_types().items():
        add(total, gpu_amounts(kind.profile, kind.gpus * count) | host_amounts(kind.host, count))
    for name in federation.clusters.keys() & federation.members:
        for node in federation.clusters[name].degraded_nodes:
            kind, gpus, cpus, memory, rdma, condition = node.availability_if_idle()[:6]
            if node.leaf is not None:
                add(total, gpu_amounts(kind.profile, kind.gpus) | host_amounts(node.type.host, 1), -1)
            if node.leaf is not None and condition != CLOSED:
                host = (max(cpus, 0), max(memory, 0), rdma)
                add(total, gpu_amounts(kind.profile, gpus.bit_count()) | host_amounts(host, 1))
    return total
