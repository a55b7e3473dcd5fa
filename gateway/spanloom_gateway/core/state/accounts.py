"""One branch of the tenant tree: what it may use, and what it uses across all clusters."""

from __future__ import annotations

from fractions import Fraction

from msgspec import Struct

from spanloom_gateway.core.state.exclusive import ExclusiveCharge, ExclusiveNodes
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.resources import Amounts, Tally, add, amounts_of
from spanloom_schemas.spec.region import JobClass, Tenant
from spanloom_schemas.values import to_milli

ROOT = ""


class Usage(Struct, frozen=True, gc=False):
    """A branch's use of each resource, in the tenancy's common unit, as hierarchical DRF counts it.

    The amounts share a denominator, because integers are far quicker than fractions.
    """

    numerators: dict[str, int]
    denominator: int
    share: int | Fraction  # the largest amount, over the branch's weight


class UsageHistory:
    """An exponential average of what a branch's runs held, in whole thousandths so that shares stay exact."""

    def __init__(self) -> None:
        self.running = Tally()
        self.last_average: Amounts = {}
        self.as_of_s: float = 0

    def change(self, amounts: Amounts, times: int, at_s: float, half_life_s: float | None) -> None:
        self.last_average = self.average(at_s, half_life_s) if half_life_s else {}
        self.as_of_s = max(self.as_of_s, at_s)
        self.running.add(amounts, times)

    def average(self, at_s: float, half_life_s: float) -> Amounts:
        weight = 0.5 ** (max(at_s - self.as_of_s, 0) / half_life_s)
        average = {resource: round(amount * weight) for resource, amount in self.last_average.items()}
        running = self.running.total()
        add(average, {resource: round(amount * (1 - weight)) for resource, amount in running.items()})
        return average


class Account:
    def __init__(self, tenant: Tenant, parent: Account | None) -> None:
        self.tenant = tenant
        self.parent = parent
        self.path: str = f"{parent.path}/{tenant.name}" if parent and parent.path else tenant.name
        self.lineage: tuple[Account, ...] = (self, *(parent.lineage if parent else ()))  # up to the root
        self.children: list[Account] = []
        self.leaves = 0  # a mask of the leaves at or under it
        self.weight = to_milli(tenant.weight)
        self.per_weight = 1  # multiplying by this divides by the weight, on a scale common to its siblings
        self.full_floor: Amounts = {}  # its own and its part of its parent's
        self.floor: Amounts = {}  # that, scaled to the healthy hardware
        self.ceiling = amounts_of(tenant.ceiling)
        self.has_ceiling: bool = bool(self.ceiling) or (parent is not None and parent.has_ceiling)
        inherited: tuple[JobClass, ...] = parent.classes if parent else ("batch",)
        self.classes: tuple[JobClass, ...] = inherited if tenant.classes is None else tenant.classes
        self.clusters: tuple[str, ...] = tuple(
            cluster
            for cluster in (parent.clusters if parent else tenant.clusters or ())
            if tenant.clusters is None or cluster in tenant.clusters
        )
        caps_s = (tenant.most_grace_s, parent.max_grace_s if parent else None)
        self.max_grace_s: float = min(cap_s for cap_s in caps_s if cap_s is not None)

        self._used = Tally()
        self.active: Amounts = {}  # by the gangs that are not leaving, which is what shares are made of
        # A leaf's, for `used` and `active`.
        self.used_nodes, self.active_nodes = ExclusiveNodes(), ExclusiveNodes()
        self.gangs: dict[Attempt, None] = {}  # those gangs, for a leaf
        self.gangs_by_rank: dict[tuple[int, int], int] = {}  # counts, by class and priority
        self.elastic_gangs = 0  # how many run above their least size
        self.history = UsageHistory()

        # Worked out from `active` when asked for, and dropped when that changes.
        self.cached_share: int | None = None
        self.cached_usage: dict[object, Usage] = {}
        self.cached_children_by_share: list[Account] | None = None

    @property
    def used(self) -> Amounts:
        """What its gangs hold until they are gone, which is what a ceiling limits."""
        return self._used.total()

    def charge(self, amounts: Amounts, times: int = 1) -> None:
        idle = self.used_nodes.count(amounts, times) if isinstance(amounts, ExclusiveCharge) else None
        for account in self.lineage:
            account._used.add(amounts, times)
            if idle:
                account._used.add(idle)

    def add_active(self, amounts: Amounts, times: int = 1) -> None:
        idle = self.active_nodes.count(amounts, times) if isinstance(amounts, ExclusiveCharge) else None
        for account in self.lineage:
            add(account.active, amounts, times)
            if idle:
                add(account.active, idle)
            account.clear_caches()

    def clear_caches(self) -> None:
        self.cached_share = self.cached_children_by_share = None
        self.cached_usage.clear()

    def exceeded_ceiling(self, amounts: Amounts, *, alone: bool = False) -> tuple[Account, str] | None:
        """Returns the first ceiling that these amounts would exceed, on top of what is used or `alone`."""
        if isinstance(amounts, ExclusiveCharge):
            amounts = (ExclusiveNodes() if alone else self.used_nodes).added_by(amounts)
        for account in self.lineage:
            for resource, ceiling in account.ceiling.items():
                used = 0 if alone else account.used.get(resource, 0)
                if resource in amounts and used + amounts[resource] > ceiling:
                    return account, resource
        return None

    def competing_branches(self, other: Account) -> tuple[Account, Account]:
        """Returns the two siblings under which this leaf and the other lie."""
        pairs = zip(reversed(self.lineage), reversed(other.lineage), strict=False)
        return next((ours, theirs) for ours, theirs in pairs if ours is not theirs)
