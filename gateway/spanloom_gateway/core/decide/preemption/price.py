"""The price of a stop, which is the GPU time that it wastes, and when an optional stop pays.

Against a wide job, whose GPUs are lent while it waits, work that can never be saved counts up to
`_WHOLE_RUN_WEIGHT` times, but never as more GPUs than the wide job has, and not in a repair.
"""

from collections.abc import Collection, Iterable
from enum import IntEnum
from itertools import pairwise
from math import ceil, inf

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide.preemption.candidates import UNCONDITIONAL, Candidates, Right
from spanloom_gateway.core.decide.preemption.preemptor import Preemptor
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.floors import is_within_floor
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.saving import cannot_save, next_save_s, stop_overhead_s
from spanloom_gateway.core.topology.footprint import Footprint

IDLE_S = 3600  # how long GPUs that are stopped but not taken are expected to stand idle
NODE_GPUS = 8
_WHOLE_RUN_WEIGHT = 32
_ROUNDING = 0.001


class Action(IntEnum):
    SHRINK = 0
    STOP = 1
    MOVE = 2


# Lower goes first, whatever the price: being moved; class; being inside an ancestor's floor; the place of its
# priority among its tenant's; and being more than a harmless shrink.
Tier = tuple[bool, int, bool, int, bool]
LOWEST_TIER: Tier = (False, 0, False, 0, False)


class Victim(Struct, eq=False):
    attempt: Attempt
    account: Account
    right: Right
    action: Action
    footprint: Footprint  # the whole gang's, or that of its spare replicas, or that of the rest
    charge: Amounts
    gpus: int
    protected_gpus: int  # the least that an elastic gang must keep
    tier: Tier
    price: float  # in GPU-seconds, without the GPUs that are left idle

    def rate(self, wanted: int) -> float:
        """Returns the price of each GPU that is of use to a job that wants this many more."""
        if self.gpus <= wanted:
            return self.price / (self.gpus or 1)
        return (self.price + (self.gpus - wanted) * IDLE_S * (self.action is Action.STOP)) / wanted


def waste(state: RegionState, gang: Attempt, now_s: float) -> tuple[float, float]:
    """Returns the GPU-seconds that a stop wastes: in unsaved work, and in saving and restarting."""
    unsaved = overhead = 0.0
    for run in gang.job.kind.hosted_by(gang) or (gang,):
        gpus = run.gpus or 1  # a job with no GPUs still loses something
        if run.unsaved_since_s < now_s:
            unsaved += gpus * (now_s - run.unsaved_since_s)
        overhead += gpus * stop_overhead_s(run, state.grace_s(run.job))
    return unsaved, overhead


class Pricing:
    """Turns the gangs that one preemptor may evict or move into victims."""

    def __init__(
        self, state: RegionState, candidates: Candidates, now_s: float, *, looks_ahead: bool
    ) -> None:
        """Unless it `looks_ahead`, it leaves out each victim whose stop alone would not pay yet."""
        self.too_early: dict[Attempt, float] = {}  # those, with when it would
        self.looks_ahead = looks_ahead
        self.state = state
        self.candidates = candidates
        self.priced: dict[Attempt, list[Victim]] = {}  # a gang that has been taken has no more victims
        self._preemptor = candidates.preemptor
        self._now_s = now_s
        self._ranks: dict[tuple[str, int, int], tuple[Account, tuple[int, bool, int]]] = {}
        self._shares: dict[Account, float] = {}

    def victims(self, gang: Attempt) -> list[Victim]:
        """Returns none, one or, for an elastic gang, two: the replicas that it can spare, and the rest."""
        if (victims := self.priced.get(gang)) is None:
            effort.spend(1 + gang.gpus // (4 * effort.GPUS_PER_STEP))
            found = self.candidates.of(gang)
            victims = self._price(gang, *found) if found else []
            self.priced[gang] = victims = [*filter(self._might_pay, victims)]
        return victims

    def _might_pay(self, victim: Victim) -> bool:
        if victim.right in UNCONDITIONAL:
            return True
        if self.looks_ahead:  # the first to be stopped is the one whose stop pays first
            at_s = expected_at_s(self.state, self._preemptor, [victim], self._preemptor.gpus, self._now_s)
            victim.price = (victim.gpus or 1) * (at_s - self._now_s)
            return True
        at_s, _ = pays_at_s(self.state, self._preemptor, [victim], self._preemptor.gpus, self._now_s)
        if at_s > self._now_s:
            self.too_early.setdefault(victim.attempt, at_s)
        return at_s <= self._now_s

    def _price(self, gang: Attempt, right: Right, protected: int) -> list[Victim]:
        job, is_moved = gang.job, right is Right.MOVE
        account, rank = self._ranks.get((job.tenant, job.class_rank, job.priority)) or self._rank(job)
        unsaved, overhead = waste(self.state, gang, self._now_s)
        action, tier = Action.MOVE if is_moved else Action.STOP, (is_moved, *rank, gang.run is not None)
        price, footprint = unsaved + overhead, gang.footprint
        whole = Victim(
            gang, account, right, action, footprint, gang.charge, gang.gpus, protected, tier, price
        )
        if is_moved or (keeps := max(protected, job.sizes[0])) >= gang.gpus:
            return [whole]
        core, spare = footprint.split(keeps)
        spared = {key: amount * spare.gpus // gang.gpus for key, amount in gang.charge.items()}
        spared.pop("spine_gbps", None)
        rest = {key: amount - spared.get(key, 0) for key, amount in gang.charge.items()}
        tier = (False, *rank, bool(unsaved) or overhead > self._preemptor.gpus * IDLE_S)
        shrink = replace(
            whole, action=Action.SHRINK, footprint=spare, charge=spared, gpus=spare.gpus, tier=tier
        )
        stop = replace(whole, footprint=core, charge=rest, gpus=core.gpus)
        return [shrink] * bool(spare.gpus) + [stop] * (not protected)

    def _rank(self, job: Job) -> tuple[Account, tuple[int, bool, int]]:
        account = self.state.accounts[job.tenant]
        in_floor = any(is_within_floor(branch, self._preemptor.charge) for branch in account.lineage[1:-1])
        below = sum((job.class_rank, -inf) < other < job.rank for other in account.gangs_by_rank)
        return self._ranks.setdefault((job.tenant, *job.rank), (account, (job.class_rank, in_floor, below)))

    def share(self, account: Account) -> float:
        """Returns the share of the tenant's branch that competes with the preemptor's. It breaks ties."""
        if (share := self._shares.get(account)) is None:
            ours, tenancy = self._preemptor.account, self.state.tenancy
            theirs = account if account is ours else ours.competing_branches(account)[1]
            share = self._shares[account] = tenancy.share(theirs) / (
                tenancy.whole * theirs.per_weight * theirs.weight
            )
        return share

    def shares_changed(self) -> None:
        """Reads the shares again, but keeps the old ones if their order holds: then no victim moves."""
        before, self._shares = self._shares, {}
        tenants = dict.fromkeys(key.tenant for key, _ in self.candidates.groups)
        now = {account: self.share(account) for account in map(self.state.accounts.__getitem__, tenants)}
        if now.keys() <= before.keys():
            pairs = sorted((before[account], share) for account, share in now.items())
            if all((a < c and b < d) or (a, b) == (c, d) for (a, b), (c, d) in pairwise(pairs)):
                self._shares = before


def idle_gpus(victims: Iterable[Victim], taken_gpus: int) -> int:
    """Returns how many of the GPUs that stop are not taken. A gang that shrinks or moves keeps its own."""
    return max(sum(victim.gpus for victim in victims if victim.action is Action.STOP) - taken_gpus, 0)


def pays_at_s(
    state: RegionState, preemptor: Preemptor, victims: Collection[Victim], taken_gpus: int, now_s: float
) -> tuple[float, float]:
    """Returns when the preemptor will have lost as much by waiting as its optional stops would waste.

    The first time holds if no victim saves meanwhile, and the second if all just have. Saves and restarts do
    not count, so a job that saves yields to one of its own size at once.
    """
    optional = {victim.attempt: victim for victim in victims if victim.right not in UNCONDITIONAL}
    cap_s, since_s = state.config.policy.unsaved_protection_s, preemptor.waiting_since_s
    for gang, victim in optional.items():
        # A wider gang that started while it waited had a reservation, which that wait must not undo.
        if victim.right is Right.FAIR_SHARE and gang.run and gang.gpus > preemptor.gpus:
            since_s = max(since_s, gang.job.runs[0].start_s)
    # The waiting jobs that are just like it take what it leaves of a node, and have waited too.
    left = min(sum(victim.gpus for victim in victims), NODE_GPUS) - taken_gpus
    followers = max(min(preemptor.followers_gpus, left), 0)
    idle = idle_gpus((victim for victim in victims if victim.attempt in optional), taken_gpus + followers)
    losing = (preemptor.gpus + followers) or 1
    # A job that is stopped for a far smaller one leaves more GPUs idle, and for longer, before it fits again.
    fixed = idle * min(IDLE_S, cap_s) * max(idle / losing, 1)
    at_risk: list[tuple[Attempt, bool]] = []
    for gang, victim in optional.items():
        if victim.action is Action.SHRINK and victim.tier[-1]:  # it restarts far more GPUs than it gives up
            fixed += waste(state, gang, now_s)[1]
        runs = (run for run in gang.job.kind.hosted_by(gang) or (gang,) if run.unsaved_since_s < inf)
        at_risk += ((run, victim.right is not Right.REPAIR and cannot_save(run.job)) for run in runs)
    # Backfill keeps a wide job's GPUs busy, so its wait buys little of the work that can never be saved.
    weight = min(
        max(losing / (sum(run.gpus for run, is_whole in at_risk if is_whole) or 1), 1), _WHOLE_RUN_WEIGHT
    )
    weighed = [
        ((run.gpus or 1) * (weight if is_whole else 1), now_s - run.unsaved_since_s)
        for run, is_whole in at_risk
    ]
    growing = sum(gpus for gpus, _ in weighed)
    unsaved = min(sum(gpus * age_s for gpus, age_s in weighed), growing * cap_s)
    owing = fixed + unsaved - losing * (now_s - since_s)
    capped_s = since_s + (fixed + growing * cap_s) / losing
    at_s = min(capped_s, now_s + owing / (losing - growing) if losing > growing else inf)
    return (ceil(at_s) if owing > _ROUNDING else now_s), max(since_s + fixed / losing, now_s)


def expected_at_s(
    state: RegionState, preemptor: Preemptor, victims: Collection[Victim], taken_gpus: int, now_s: float
) -> float:
    """Returns when the stops will pay, if the victims that save on timers do so as expected."""
    saves_s = [
        next_save_s(victim.attempt, now_s) or inf
        for victim in victims
        if victim.attempt.unsaved_since_s < inf
    ]
    at_s, if_saved_s = pays_at_s(state, preemptor, victims, taken_gpus, now_s)
    return min(at_s, max(if_saved_s, *saves_s)) if saves_s else at_s
