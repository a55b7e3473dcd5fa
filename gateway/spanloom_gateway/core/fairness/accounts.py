"""One branch of the tenant tree: what it may use, and what it uses now across all clusters."""

from __future__ import annotations

from fractions import Fraction

from spanloom_gateway.core.fairness.history import History
from spanloom_gateway.core.fairness.resources import Amounts, add, amounts_of
from spanloom_gateway.core.job import Attempt
from spanloom_schemas.spec.region import JobClass, Tenant
from spanloom_schemas.values import to_milli

ROOT = ""

# A branch's use of each resource, in the tenancy's common unit, as hierarchical DRF counts it.
Standing = dict[str, int | Fraction]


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
        caps_s = (tenant.most_grace_s, parent.most_grace_s if parent else None)
        self.most_grace_s: float = min(cap_s for cap_s in caps_s if cap_s is not None)

        self.used: Amounts = {}  # until its gangs are gone, which is what a ceiling limits
        self.kept: Amounts = {}  # by the gangs that are not leaving, which is what shares are made of
        self.gangs: dict[Attempt, None] = {}  # those gangs, for a leaf
        self.gangs_by_rank: dict[tuple[int, int], int] = {}  # counts, by class and priority
        self.history = History()
        # Worked out from `kept` when asked for, and dropped when that changes.
        self.share: int | None = None
        self.standings: dict[object, Standing] = {}
        self.children_by_share: list[Account] | None = None

    def charge(self, amounts: Amounts, times: int = 1) -> None:
        for account in self.lineage:
            add(account.used, amounts, times)

    def keep(self, amounts: Amounts, times: int = 1) -> None:
        for account in self.lineage:
            add(account.kept, amounts, times)
            account.forget_shares()

    def forget_shares(self) -> None:
        self.share = self.children_by_share = None
        self.standings.clear()

    def ceiling_passed(self, amounts: Amounts, *, alone: bool = False) -> tuple[Account, str] | None:
        """The first ceiling that these amounts would pass: on top of what is in use, or all alone."""
        for account in self.lineage:
            for resource, ceiling in account.ceiling.items():
                used = 0 if alone else account.used.get(resource, 0)
                if resource in amounts and used + amounts[resource] > ceiling:
                    return account, resource
        return None

    def branches_apart(self, other: Account) -> tuple[Account, Account]:
        """The siblings that this leaf and another lie under."""
        pairs = zip(reversed(self.lineage), reversed(other.lineage), strict=False)
        return next((own, theirs) for own, theirs in pairs if own is not theirs)
