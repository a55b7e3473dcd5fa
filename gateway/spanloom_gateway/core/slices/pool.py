"""A slice's GPUs as a region of their own, so that the placement engine can search them."""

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

Seats = dict[tuple[str, str], int]  # masks of GPUs, by cluster and node


def seats_of(placement: Placement) -> Seats:
    masks = [mask_of(devices.gpus) for devices in placement.devices]
    seats: Seats = defaultdict(int)
    for part in placement.parts:
        for node, at in zip(part.nodes, part.devices, strict=True):
            seats[part.cluster, node] |= masks[at]
    return dict(seats)


def lies_within(placement: Placement, seats: Seats) -> bool:
    return all(seat in seats and not gpus & ~seats[seat] for seat, gpus in seats_of(placement).items())


class Pool:
    """Bookings follow the log. The indexes are built only when a search wants them, so replay builds none."""

    def __init__(self, region: Federation) -> None:
        self.live = Federation()
        self.live.silent = region.silent
        self.idle = Federation()  # the same, with nothing booked and nothing unwell
        self._region = region
        self._fitted_to: Placement | None = None
        self._health_changes = -1

    def footprint_of(self, placement: Placement, host: HostResources) -> Footprint:
        for part in placement.parts:
            if part.cluster not in self.live.clusters:
                self.live.clusters[part.cluster] = Cluster(part.cluster, Inventory((), {}, ()))
            own, real = self.live.clusters[part.cluster].nodes, self._region.clusters[part.cluster].nodes
            own |= {name: Node(part.cluster, name, real[name].type) for name in {*part.nodes} - own.keys()}
        for hold in placement.spine:
            self.live.spine.add(*hold.between)
        return footprint_of(self.live, placement, host)

    def fit_to(self, placement: Placement, host: HostResources) -> None:
        """Call before a search, with the slice's placement and what each of its workers holds."""
        if placement is not self._fitted_to:
            self.idle = Federation()
            self._build(self.idle, placement, host)
        elif self._health_changes == self._region.health_changes:
            return
        self._fitted_to, self._health_changes = placement, self._region.health_changes
        self._build(self.live, placement, host)

    def _build(self, federation: Federation, placement: Placement, host: HostResources) -> None:
        seats, worker_gpus = seats_of(placement), len(placement.devices[0].gpus)
        for name in dict.fromkeys([*federation.clusters, *(part.cluster for part in placement.parts)]):
            real = self._region.clusters[name]
            federation.add_inventory_chunk(InventoryReported(name, _seated_part(real, seats)))
            own = federation.clusters[name]
            for node in (node for leaf in own.leaves for node in leaf.nodes):
                gpus, twin = seats[name, node.name], real.nodes[node.name]
                restriction = _all_but(node, gpus, host, worker_gpus)
                if federation is self.live:
                    restriction = replace(restriction, closed="closed" if twin.condition == CLOSED else None)
                    own.set_health(node, "throttled" if twin.is_throttled(gpus) else "healthy", None)
                    node.set_unknown(twin.unknown)
                node.restrict(restriction)
        links = [AppliedLink(hold.between, hold.gbps) for hold in placement.spine]
        federation.configure(tuple(federation.clusters), links)


def _seated_part(cluster: Cluster, seats: Seats) -> Inventory:
    """Without the declared network, whose coordinates assume every node: the levels still guide placement."""
    groups = tuple(
        replace(group, names=names)
        for group in cluster.inventory.groups
        if (names := tuple(name for name in group.names if (cluster.name, name) in seats))
    )
    return Inventory(cluster.inventory.levels, cluster.inventory.profiles, groups)


def _all_but(node: Node, gpus: int, host: HostResources, worker_gpus: int) -> Restriction:
    """The rest of the node is foreign. Of a resource that it names none of, a slice has its GPUs' share."""
    kind, count = node.type, gpus.bit_count()
    cpus, memory_gib = (
        from_milli(whole - (each * count // worker_gpus if each else whole * count // kind.gpus))
        for whole, each in zip(kind.host[:2], host[:2], strict=True)
    )
    return Restriction(node.name, None, tuple(members(kind.all_gpus & ~gpus)), cpus, memory_gib)
