"""Exclusive work is charged for whole nodes, since it keeps other tenants off their idle GPUs."""

from collections import Counter

from spanloom_gateway.core.state.resources import Amounts, add, charge_of, gpu_amounts
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.spec.hardware import Profile


class ExclusiveCharge(Amounts):
    """What an exclusive gang itself uses. `ExclusiveNodes` adds the idle GPUs beside it."""

    workers: tuple[tuple[Node, int], ...] = ()  # each one's node and number of GPUs
    smallest_node: Profile | None = None  # in place of `workers`, for a job that is not yet placed

    def __bool__(self) -> bool:
        return True  # it keeps nodes even if it asks for nothing


def gang_charge(placement: Placement, footprint: Footprint, amounts: Amounts | None = None) -> Amounts:
    """Returns what a tenant is charged for a gang. `amounts` are those that a snapshot has stored."""
    charge = charge_of(placement, footprint) if amounts is None else amounts
    if placement.sole_tenant:
        charge = ExclusiveCharge(charge)
        charge.workers = tuple(
            (node, gpus.bit_count()) for allocation in footprint.nodes.values() for node, gpus in allocation
        )
    return charge


class ExclusiveNodes:
    """The nodes of one tenant's exclusive gangs. Its gangs may share a node, which is charged once."""

    def __init__(self) -> None:
        self.idle: Amounts = {}  # the GPUs on those nodes that none of the gangs uses
        self._workers = Counter[Node]()
        self._gpus = Counter[Node]()
        self._idle_on: dict[Node, Amounts] = {}  # as charged, for a node's type may change meanwhile

    def count(self, charge: ExclusiveCharge, times: int) -> Amounts:
        """Counts a gang in (1) or out (-1), and returns the change in `idle`."""
        change: Amounts = {}
        for node, gpus in charge.workers:
            add(change, self._idle_on.pop(node, {}), -1)
            self._workers[node] += times
            self._gpus[node] += gpus * times
            if self._workers[node]:
                self._idle_on[node] = gpu_amounts(
                    node.type.profile, max(node.type.gpus - self._gpus[node], 0)
                )
                add(change, self._idle_on[node])
            else:
                del self._workers[node], self._gpus[node]
        add(self.idle, change)
        return change

    def added_by(self, charge: ExclusiveCharge) -> Amounts:
        """Returns what one more gang would add in all: the least possible, if it is not yet placed."""
        if (node := charge.smallest_node) is None:
            change = self.count(charge, 1)
            self.count(charge, -1)
        else:
            gpus, width = charge.get("gpus", 0) // 1000, node.wiring.gpus
            lacking = max(gpus - self.idle.get("gpus", 0) // 1000, 0 if self._workers else 1)
            change = gpu_amounts(node, (-(-lacking // width) * width if width else 0) - gpus)
        return {key: charge.get(key, 0) + change.get(key, 0) for key in charge.keys() | change.keys()}
