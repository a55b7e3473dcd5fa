"""What it costs to evict a gang, or the spare replicas of an elastic one."""

from collections.abc import Iterable
from enum import IntEnum
from functools import partial

from msgspec import Struct

from spanloom_gateway.core.decide.preemption.candidates import Candidate, Preemptor
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.floors import is_within_floor
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_gateway.core.topology.footprint import Footprint


class Action(IntEnum):
    """What happens to a victim, from the mildest."""

    ABORT = 0  # it has not started
    SHRINK = 1
    STOP = 2
    MOVE = 3  # last, because it disturbs a job that is no candidate


# Compared from the left: GPUs moved, stopped and restarted smaller; then, weighted by GPUs, class, being
# inside the branch's floor, priority and how little the branch has; GPU-seconds since a checkpoint; jobs.
Cost = tuple[float, ...]

# Whether a tenant only borrows from its own relatives, and how little its branch has. The lowest gives first.
TenantRank = tuple[bool, float]


class Victim(Struct, eq=False):
    attempt: Attempt
    account: Account
    action: Action
    footprint: Footprint  # the whole gang's, or that of its spare replicas, or that of the rest
    charge: Amounts
    gpus: int
    cost: Cost
    for_fair_share: bool  # it may be taken only while its branch has more than the preemptor's would


def fixed_cost(cost: Cost) -> Cost:
    """Returns the part of a cost that depends neither on the tenants' shares nor on the time."""
    return (*cost[:4], cost[5])


def total_cost(victims: Iterable[Victim]) -> Cost:
    return tuple(map(sum, zip(*(victim.cost for victim in victims), strict=True)))


class Pricing:
    """Turns candidates into victims, each with its cost for one preemptor."""

    def __init__(self, tenancy: Tenancy, preemptor: Preemptor, now_s: float) -> None:
        self._tenancy = tenancy
        self._preemptor = preemptor
        self._now_s = now_s
        self._costs_per_gpu: dict[tuple[str, int, int], Cost] = {}

    def victims(self, candidate: Candidate) -> list[Victim]:
        """Returns one victim or, for an elastic gang, two: the replicas that it can spare, and the rest."""
        attempt = candidate.attempt
        price = partial(self._price, attempt, candidate.for_fair_share)
        whole = Action.STOP if attempt.run else Action.ABORT
        keeps = max(candidate.protected_gpus, attempt.job.sizes[0])
        if keeps >= attempt.gpus:
            return [price(whole, attempt.footprint, attempt.charge)]
        core, spare = attempt.footprint.split(keeps)
        spare_charge = {
            key: amount * spare.gpus // attempt.gpus
            for key, amount in attempt.charge.items()
            if key != "spine_gbps"
        }
        victims = [price(min(whole, Action.SHRINK), spare, spare_charge)] if spare.gpus else []
        if not candidate.protected_gpus:
            core_charge = {key: amount - spare_charge.get(key, 0) for key, amount in attempt.charge.items()}
            victims.append(price(Action.STOP, core, core_charge))
        return victims

    def move(self, attempt: Attempt) -> Victim:
        return self._price(attempt, False, Action.MOVE, attempt.footprint, attempt.charge)

    def _price(
        self, attempt: Attempt, for_fair_share: bool, action: Action, footprint: Footprint, charge: Amounts
    ) -> Victim:
        job, gpus = attempt.job, attempt.gpus if footprint is attempt.footprint else footprint.gpus
        class_rank, inside_floor, priority, poverty = self.per_gpu(job.tenant, job.class_rank, job.priority)
        size = gpus or 1  # a job with no GPUs still loses something
        cost = (
            size * (action is Action.MOVE),
            size * (action is Action.STOP),
            attempt.gpus * (action is Action.SHRINK),
            size * class_rank,
            size * inside_floor,
            size * priority,
            size * poverty,
            size * (self._now_s - attempt.saved_s) if attempt.run else 0,
            1,
        )
        account = self._tenancy.accounts[job.tenant]
        return Victim(attempt, account, action, footprint, charge, gpus, cost, for_fair_share)

    def per_gpu(self, tenant: str, class_rank: int, priority: int) -> Cost:
        """Returns, for one GPU, the part of a cost that depends only on the job's tenant and rank."""
        key = (tenant, class_rank, priority)
        if (cost := self._costs_per_gpu.get(key)) is None:
            account, preemptor = self._tenancy.accounts[tenant], self._preemptor
            inside_floor, poverty = self.rank_tenant(account)
            above = (priority - preemptor.job.priority) * (account is preemptor.account)
            cost = self._costs_per_gpu[key] = (class_rank, inside_floor, above, poverty)
        return cost

    def branch_of(self, account: Account) -> Account:
        """Returns the tenant's branch that competes with the preemptor's."""
        ours = self._preemptor.account
        return account if account is ours else ours.competing_branches(account)[1]

    def rank_tenant(self, account: Account) -> TenantRank:
        theirs = self.branch_of(account)
        share = self._tenancy.share(theirs) / (self._tenancy.whole * theirs.per_weight * theirs.weight)
        inside_floor = any(
            is_within_floor(branch, self._preemptor.charge) for branch in account.lineage[1:-1]
        )
        return (inside_floor, -share)
