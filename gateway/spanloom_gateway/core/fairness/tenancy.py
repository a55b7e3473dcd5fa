"""The tenant tree as a whole, measured against the region's hardware."""

from collections import Counter
from collections.abc import Collection, Iterable
from math import lcm

from spanloom_gateway.core.fairness.accounts import ROOT, Account
from spanloom_gateway.core.fairness.floors import set_floors
from spanloom_gateway.core.fairness.protection import Protection
from spanloom_gateway.core.fairness.resources import Amounts
from spanloom_gateway.core.fairness.roster import Roster
from spanloom_gateway.core.job import Attempt
from spanloom_schemas.spec.region import RESOURCES, RegionConfig, Tenant


class Tenancy:
    """Shares are integers: each resource is counted in a unit that makes all capacities equal."""

    def __init__(self, config: RegionConfig) -> None:
        top = Tenant(ROOT, clusters=config.clusters, most_grace_s=config.policy.most_grace_s)
        self.root = Account(top, None)
        self.accounts = {ROOT: self.root}  # by path, parents first
        self.leaves: list[Account] = []  # by their bits in a mask
        self.gangs_by_class = Counter[int]()
        self.roster = Roster()
        self.unsettled: dict[Account, None] = {}  # leaves whose gangs, floor or waiting jobs have changed
        self.claiming_floor = 0  # a mask of the leaves with a waiting job that fits their floor
        self.outranking = 0  # and of those with one that outranks a gang of their own
        self.capacity: Amounts = {}
        self.whole = 1  # a share of everything
        self.units: dict[str, int] = {}
        self.floors_short: dict[str, tuple[int, int]] = {}
        self._protections: dict[Account, Protection] = {}
        self._adopt(self.root, config.tenants)

    def _adopt(self, parent: Account, tenants: Iterable[Tenant]) -> None:
        for tenant in tenants:
            account = Account(tenant, parent)
            self.accounts[account.path] = account
            parent.children.append(account)
            self._adopt(account, tenant.children)
            if not account.children:
                account.leaves = 1 << len(self.leaves)
                self.leaves.append(account)
            parent.leaves |= account.leaves
        weights = lcm(*(child.weight for child in parent.children))
        for child in parent.children:
            child.per_weight = weights // child.weight

    def set_capacity(self, healthy: Amounts) -> None:
        self.capacity = healthy
        counted = {resource: healthy[resource] for resource in RESOURCES if resource in healthy}
        self.whole = lcm(*counted.values())
        self.units = {resource: self.whole // amount for resource, amount in counted.items()}
        self.floors_short = set_floors(self.root, healthy)
        self._protections.clear()
        self.unsettle_all()
        for account in self.accounts.values():
            account.forget_shares()

    def join(self, attempt: Attempt) -> None:
        """Count a gang as one that its tenant keeps."""
        self.roster.add(attempt)
        self.count(attempt, 1)

    def leave(self, attempt: Attempt) -> None:
        self.roster.remove(attempt)
        self.count(attempt, -1)

    def count(self, attempt: Attempt, times: int) -> None:
        """All but the roster, which a trial skips: a job that a round has dealt with is no victim in it."""
        account = self.accounts[attempt.job.tenant]
        if times > 0:
            account.gangs[attempt] = None
            self.protection(account).join(attempt)
        else:
            del account.gangs[attempt]
            self.protection(account).leave(attempt)
        account.keep(attempt.charge, times)
        rank = (attempt.job.class_rank, attempt.job.priority)
        account.gangs_by_rank[rank] = account.gangs_by_rank.get(rank, 0) + times
        if not account.gangs_by_rank[rank]:
            del account.gangs_by_rank[rank]
        self.gangs_by_class[rank[0]] += times
        self.unsettled[account] = None

    def unsettle_all(self) -> None:
        self.unsettled = dict.fromkeys(self.leaves)

    def protection(self, leaf: Account) -> Protection:
        if leaf not in self._protections:
            self._protections[leaf] = Protection(leaf)
        return self._protections[leaf]

    def runs_class_below(self, class_rank: int) -> bool:
        return any(self.gangs_by_class[lower] for lower in range(class_rank))

    def share(self, account: Account) -> int:
        """Its dominant share over its weight. Only siblings' can be compared."""
        if account.share is None:
            account.share = self.share_with(account, {}, self.units)
        return account.share

    def poorest_first(self, parent: Account) -> list[Account]:
        if parent.children_by_share is None:
            parent.children_by_share = sorted(parent.children, key=self.share)
        return parent.children_by_share

    def share_with(self, account: Account, extra: Amounts, among: Collection[str]) -> int:
        """The same, among some resources only, if it kept this much more."""
        kept = account.kept
        shares = [
            (kept.get(resource, 0) + extra.get(resource, 0)) * unit
            for resource, unit in self.units.items()
            if resource in among
        ]
        return max(shares, default=0) * account.per_weight
