"""A slice's GPUs as a small federation of their own, so that the placement engine can search them."""

from collections import defaultdict

from msgspec.structs import replace

from spanloom_gateway.core.topology.bits import mask_of, members
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint, footprint_of
from spanloom_gateway.core.topology.node import CLOSED, HostResources, Node
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.log.observations import InventoryReported, Restriction
from spanloom_schemas.spec.hardware import Inventory
from spanloom_schemas.spec.region import AppliedLink
from spanloom_schemas.values import from_milli

GpuMasks = dict[tuple[str, str], int]  # by cluster and node


def gpu_masks(placement: Placement) -> GpuMasks:
    by_devices = [mask_of(devices.gpus) for devices in placement.devices]
    masks: GpuMasks = defaultdict(int)
    for part in placement.parts:
        for node, at in zip(part.nodes, part.devices, strict=True):
            masks[part.cluster, node] |= by_devices[at]
    return dict(masks)


def lies_within(placement: Placement, masks: GpuMasks) -> bool:
    return all(node in masks and not gpus & ~masks[node] for node, gpus in gpu_masks(placement).items())


class SlicePool:
    """Bookings follow the log. The indexes are built only when a search wants them, so replay builds none."""

    def __init__(self, region: Federation) -> None:
        self.live = Federation()
        self.live.silent = region.silent
        self.idle = Federation()  # the same hardware, all healthy and with nothing booked
        self._region = region
        self._indexed: Placement | None = None
        self._health_changes = -1

    def footprint_of(self, placement: Placement, host: HostResources) -> Footprint:
        """Returns what a job in the slice occupies, making the pool's own copies of nodes as needed."""
        for part in placement.parts:
            if part.cluster not in self.live.clusters:
                self.live.clusters[part.cluster] = Cluster(part.cluster, Inventory((), {}, ()))
            copies, real = self.live.clusters[part.cluster].nodes, self._region.clusters[part.cluster].nodes
            copies |= {
                name: Node(part.cluster, name, real[name].type) for name in {*part.nodes} - copies.keys()
            }
        for hold in placement.spine:
            self.live.spine.add(*hold.between)
        return footprint_of(self.live, placement, host)

    def refresh_indexes(self, placement: Placement, host: HostResources) -> None:
        """Prepares for a search, given the slice's placement and what each of its workers holds."""
        if placement is not self._indexed:
            self.idle = Federation()
            self._build(self.idle, placement, host)
        elif self._health_changes == self._region.health_changes:
            return
        self._indexed, self._health_changes = placement, self._region.health_changes
        self._build(self.live, placement, host)

    def _build(self, federation: Federation, placement: Placement, host: HostResources) -> None:
        masks, worker_gpus = gpu_masks(placement), len(placement.devices[0].gpus)
        for name in dict.fromkeys([*federation.clusters, *(part.cluster for part in placement.parts)]):
            real = self._region.clusters[name]
            federation.add_inventory_chunk(InventoryReported(name, _inventory_within(real, masks)))
            copy = federation.clusters[name]
            for node in (node for leaf in copy.leaves for node in leaf.nodes):
                gpus, original = masks[name, node.name], real.nodes[node.name]
                restriction = _restrict_to(node, gpus, host, worker_gpus)
                if federation is self.live:
                    taken = tuple(members(mask_of(restriction.foreign_gpus) | original.foreign))
                    closed = "closed" if original.condition == CLOSED else None
                    restriction = replace(restriction, closed=closed, foreign_gpus=taken)
                    copy.set_health(node, "throttled" if original.is_throttled(gpus) else "healthy", None)
                    copy.set_dead_nics(node, original.dead_nics)
                    node.set_unknown(original.unknown)
                node.restrict(restriction)
        links = [AppliedLink(hold.between, hold.gbps) for hold in placement.spine]
        federation.configure(tuple(federation.clusters), links)


def _inventory_within(cluster: Cluster, masks: GpuMasks) -> Inventory:
    """Lists only these nodes. It leaves out the declared network, whose coordinates assume every node."""
    groups = tuple(
        replace(group, names=names)
        for group in cluster.inventory.groups
        if (names := tuple(name for name in group.names if (cluster.name, name) in masks))
    )
    return Inventory(cluster.inventory.levels, cluster.inventory.profiles, groups)


def _restrict_to(node: Node, gpus: int, host: HostResources, worker_gpus: int) -> Restriction:
    """Marks the rest of the node as foreign. Unless it asks, a slice has its GPUs' share of the host."""
    kind, count = node.type, gpus.bit_count()
    cpus, memory_gib = (
        from_milli(whole - (asked * count // worker_gpus if asked else whole * count // kind.gpus))
        for whole, asked in zip(kind.host[:2], host[:2], strict=True)
    )
    return Restriction(node.name, None, tuple(members(kind.all_gpus & ~gpus)), cpus, memory_gib)
