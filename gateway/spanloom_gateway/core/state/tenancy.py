"""The tenant tree as a whole, with each branch's share of the region's hardware."""

from collections.abc import Collection, Iterable
from itertools import repeat
from math import lcm
from operator import mul

from msgspec import Struct

from spanloom_gateway.core.state.accounts import ROOT, Account
from spanloom_gateway.core.state.floors import Protection, set_floors
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.journal import Journal
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.topology.footprint import NodeAllocation
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.spec.region import CLASSES, RESOURCES, RegionConfig, Tenant


class GangKey(Struct, frozen=True, gc=False):
    """Gangs with one key differ as victims only in where they are, and in when they last saved."""

    tenant: str
    class_rank: int
    priority: int
    gpus: int  # in the pool
    can_shrink: bool
    pool: tuple[str, str]  # a cluster and a model


class GangIndex:
    """The active gangs, so that preemption need not visit all. No decision may depend on their order here."""

    def __init__(self) -> None:
        self.by_tenant: dict[str, dict[GangKey, dict[Attempt, None]]] = {}  # once for each of its clusters
        # With their GPUs there. A gang's nodes may share a value that has no other gang: never change that.
        self.by_node: dict[Node, dict[Attempt, int]] = {}

    def add(self, gang: Attempt) -> None:
        groups, by_node = self.by_tenant.setdefault(gang.job.tenant, {}), self.by_node
        for part in gang.footprint.nodes.values():
            groups.setdefault(_key(gang, part), {})[gang] = None
            alone: dict[Attempt, int] = {gang: -1}
            for node, mask in part:
                gpus = mask.bit_count()
                if (on_node := by_node.get(node)) is None:
                    by_node[node] = alone = alone if alone[gang] == gpus else {gang: gpus}
                    continue
                if len(on_node) == 1:
                    on_node = by_node[node] = on_node.copy()
                on_node[gang] = on_node.get(gang, 0) + gpus

    def remove(self, gang: Attempt) -> None:
        groups, by_node = self.by_tenant[gang.job.tenant], self.by_node
        for part in gang.footprint.nodes.values():
            del groups[key := _key(gang, part)][gang]
            if not groups[key]:
                del groups[key]
            for node in dict.fromkeys(part.nodes):
                if len(by_node[node]) == 1:
                    del by_node[node]
                else:
                    del by_node[node][gang]


def _key(gang: Attempt, part: NodeAllocation) -> GangKey:
    job = gang.job
    return GangKey(job.tenant, job.class_rank, job.priority, part.gpu_count, can_shrink(gang), part.pool)


def can_shrink(gang: Attempt) -> bool:
    return gang.gpus > (gang.job.submission.spec.min_gpus or gang.gpus)  # a resize leaves this as it is


class Tenancy:
    """All the accounts. Shares are integers: each resource has a unit that makes all capacities equal."""

    def __init__(self, config: RegionConfig) -> None:
        top = Tenant(ROOT, clusters=config.clusters, most_grace_s=config.policy.most_grace_s)
        self.root = Account(top, None)
        self.accounts = {ROOT: self.root}  # by path, parents first
        self.leaves: list[Account] = []  # by their bits in a mask
        self.gangs_by_class = [0] * len(CLASSES)  # counts, by rank
        self.gang_index = GangIndex()
        self.changes = Journal[Account]()  # leaves whose gangs, floor or waiting jobs have changed
        self.capacity: Amounts = {}
        self.whole = 1  # a share of everything
        self.units: dict[str, int] = {}
        self.floors_short: dict[str, tuple[int, int]] = {}
        self._cached_protections: dict[Account, Protection] = {}
        self._add_children(self.root, config.tenants)
        self.with_ceilings = [account for account in self.accounts.values() if account.ceiling]

    def _add_children(self, parent: Account, tenants: Iterable[Tenant]) -> None:
        for tenant in tenants:
            account = Account(tenant, parent)
            self.accounts[account.path] = account
            parent.children.append(account)
            self._add_children(account, tenant.children)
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
        self._cached_protections.clear()
        self.changes.add_all()
        for account in self.accounts.values():
            account.clear_caches()

    def add_gang(self, attempt: Attempt) -> None:
        self.gang_index.add(attempt)
        self.changes.add(self.count_gang(attempt, 1))

    def remove_gang(self, attempt: Attempt) -> None:
        self.gang_index.remove(attempt)
        self.changes.add(self.count_gang(attempt, -1))

    def count_gang(self, attempt: Attempt, times: int) -> Account:
        """Counts a gang in (1) or out (-1) of the share and floor of its account, which it returns.

        A trial does only this: it needs no index, since a job that a round has handled is no victim in it.
        """
        job = attempt.job
        account = self.accounts[job.tenant]
        protection = self._cached_protections.get(account)
        if times > 0:
            account.gangs[attempt] = None
            if protection:
                protection.add(attempt)
        else:
            del account.gangs[attempt]
            if protection:
                protection.remove(attempt)
        account.add_active(attempt.charge, times)
        rank, by_rank = (job.class_rank, job.priority), account.gangs_by_rank
        if count := by_rank.get(rank, 0) + times:
            by_rank[rank] = count
        else:
            del by_rank[rank]
        self.gangs_by_class[job.class_rank] += times
        if job.submission.spec.min_gpus and can_shrink(attempt):
            account.elastic_gangs += times
        return account

    def protection(self, leaf: Account) -> Protection:
        if leaf not in self._cached_protections:
            self._cached_protections[leaf] = Protection(leaf)
        return self._cached_protections[leaf]

    def is_protected(self, gang: Attempt) -> bool:
        return gang in self.protection(self.accounts[gang.job.tenant]).protected_gpus

    def runs_class_below(self, class_rank: int) -> bool:
        return any(self.gangs_by_class[:class_rank])

    def share(self, account: Account) -> int:
        """Returns the branch's dominant share over its weight. Only siblings' shares can be compared."""
        if account.cached_share is None:
            amounts = map(account.active.get, self.units, repeat(0))
            account.cached_share = max(map(mul, amounts, self.units.values()), default=0) * account.per_weight
        return account.cached_share

    def share_with(self, account: Account, extra: Amounts, among: Collection[str]) -> int:
        """Returns the branch's share among some resources only, if it used `extra` more."""
        active = account.active
        shares = [
            (active.get(resource, 0) + extra.get(resource, 0)) * unit
            for resource, unit in self.units.items()
            if resource in among
        ]
        return max(shares, default=0) * account.per_weight

    def children_by_share(self, parent: Account) -> list[Account]:
        """Returns the branch's children, the least share first."""
        if parent.cached_children_by_share is None:
            parent.cached_children_by_share = sorted(parent.children, key=self.share)
        return parent.cached_children_by_share
