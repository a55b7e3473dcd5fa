"""The price of a stop, which is the GPU time that it wastes, and when an optional stop pays."""

from collections.abc import Collection, Iterable
from enum import IntEnum
from math import inf

from msgspec import Struct

from spanloom_gateway.core.decide.preemption.candidates import Candidates, Preemptor, Right
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.floors import is_within_floor
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.saving import next_save_s, stop_overhead_s
from spanloom_gateway.core.topology.footprint import Footprint

IDLE_S = 3600  # how long GPUs that are stopped but not taken are expected to stand idle
_NODE_GPUS = 8


class Action(IntEnum):
    SHRINK = 0
    STOP = 1
    MOVE = 2


# Lower goes first, whatever the price: being moved; class; being inside an ancestor's floor; the place of its
# priority among its tenant's; and being more than a harmless shrink.
Tier = tuple[bool, int, bool, int, bool]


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


def waste(state: RegionState, gang: Attempt, now_s: float, cap_s: float = inf) -> tuple[float, float]:
    """Returns the GPU-seconds that a stop wastes: in unsaved work, and in saving and restarting."""
    unsaved = overhead = 0.0
    for run in gang.job.kind.hosted_by(gang) or (gang,):
        gpus = run.gpus or 1  # a job with no GPUs still loses something
        unsaved += gpus * min(max(now_s - run.unsaved_since_s, 0), cap_s)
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
        self._tiers: dict[tuple[str, int, int], tuple[int, bool, int]] = {}
        self._shares: dict[Account, float] = {}

    def victims(self, gang: Attempt) -> list[Victim]:
        """Returns none, one or, for an elastic gang, two: the replicas that it can spare, and the rest."""
        if (victims := self.priced.get(gang)) is None:
            victims = self.priced[gang] = list(filter(self._might_pay, self._price(gang)))
        return victims

    def _might_pay(self, victim: Victim) -> bool:
        if not victim.right.is_optional:
            return True
        if self.looks_ahead:  # the first to be stopped is the one whose stop pays first
            at_s = expected_at_s(self.state, self._preemptor, [victim], self._preemptor.gpus, self._now_s)
            victim.price = (victim.gpus or 1) * (at_s - self._now_s)
            return True
        at_s = pays_at_s(self.state, self._preemptor, [victim], self._preemptor.gpus, self._now_s)
        if at_s > self._now_s:
            self.too_early.setdefault(victim.attempt, at_s)
        return at_s <= self._now_s

    def _price(self, gang: Attempt) -> list[Victim]:
        if (found := self.candidates.of(gang)) is None:
            return []
        (right, protected), job = found, gang.job
        account, (unsaved, overhead) = self.state.accounts[job.tenant], waste(self.state, gang, self._now_s)

        def victim(action: Action, footprint: Footprint, charge: Amounts, gpus: int) -> Victim:
            is_harmless = (
                action is Action.SHRINK and not unsaved and overhead <= self._preemptor.gpus * IDLE_S
            )
            tier = (
                action is Action.MOVE,
                *self._rank(account, *job.rank),
                bool(gang.run) and not is_harmless,
            )
            return Victim(
                gang, account, right, action, footprint, charge, gpus, protected, tier, unsaved + overhead
            )

        keeps = max(protected, job.sizes[0])
        if right is Right.MOVE or keeps >= gang.gpus:
            return [
                victim(
                    Action.MOVE if right is Right.MOVE else Action.STOP,
                    gang.footprint,
                    gang.charge,
                    gang.gpus,
                )
            ]
        core, spare = gang.footprint.split(keeps)
        spared = {
            key: amount * spare.gpus // gang.gpus
            for key, amount in gang.charge.items()
            if key != "spine_gbps"
        }
        victims = [victim(Action.SHRINK, spare, spared, spare.gpus)] if spare.gpus else []
        if not protected:
            rest = {key: amount - spared.get(key, 0) for key, amount in gang.charge.items()}
            victims.append(victim(Action.STOP, core, rest, core.gpus))
        return victims

    def _rank(self, account: Account, class_rank: int, priority: int) -> tuple[int, bool, int]:
        key = (account.path, class_rank, priority)
        if (rank := self._tiers.get(key)) is None:
            in_floor = any(
                is_within_floor(branch, self._preemptor.charge) for branch in account.lineage[1:-1]
            )
            below = sum(
                (class_rank, -inf) < other < (class_rank, priority) for other in account.gangs_by_rank
            )
            rank = self._tiers[key] = (class_rank, in_floor, below)
        return rank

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
        self._shares.clear()


def idle_gpus(victims: Iterable[Victim], taken_gpus: int) -> int:
    """Returns how many of the GPUs that stop are not taken. A gang that shrinks or moves keeps its own."""
    return max(sum(victim.gpus for victim in victims if victim.action is Action.STOP) - taken_gpus, 0)


def could_stop_in_turn(state: RegionState, preemptor: Preemptor, victim: Victim) -> bool:
    """Whether the victim is large enough that stopping the preemptor for it would pay within a few hours."""
    gpus, cap_s = max(victim.attempt.gpus, _NODE_GPUS), state.config.policy.unsaved_protection_s
    return (preemptor.gpus - gpus) * min(IDLE_S, cap_s) <= gpus * cap_s


def pays_at_s(
    state: RegionState,
    preemptor: Preemptor,
    victims: Collection[Victim],
    taken_gpus: int,
    now_s: float,
    *,
    once_saved: bool = False,
) -> float:
    """Returns when the preemptor will have lost as much by waiting as its optional stops would waste.

    It assumes that no victim saves meanwhile, or with `once_saved` that all just have. Saves and
    restarts do not count, so a job that saves yields to one of its own size at once. They do for a
    gang that would restart far more GPUs than it gives up.
    """
    optional = [victim for victim in victims if victim.right.is_optional]
    cap_s = state.config.policy.unsaved_protection_s
    # The waiting jobs that are just like it take what it leaves of a node, and have waited too.
    freed = sum(victim.gpus for victim in victims)
    followers_gpus = max(min(preemptor.followers_gpus, freed - taken_gpus, _NODE_GPUS - taken_gpus), 0)
    fixed = idle_gpus(optional, taken_gpus + followers_gpus) * min(IDLE_S, cap_s)
    unsaved, growing, at_most = 0.0, 0, 0.0
    for gang, victim in {victim.attempt: victim for victim in optional}.items():
        lost, overhead = waste(state, gang, now_s, cap_s)
        fixed += overhead * (victim.action is Action.SHRINK and overhead > preemptor.gpus * IDLE_S)
        at_risk = sum(
            run.gpus or 1 for run in gang.job.kind.hosted_by(gang) or (gang,) if run.unsaved_since_s < inf
        )
        unsaved, growing, at_most = unsaved + lost, growing + at_risk, at_most + at_risk * cap_s
    losing = (preemptor.gpus + followers_gpus) or 1
    if once_saved:
        return max(preemptor.waiting_since_s + fixed / losing, now_s)
    owing = fixed + unsaved - losing * (now_s - preemptor.waiting_since_s)
    if owing <= 0:
        return now_s
    once_capped_s = preemptor.waiting_since_s + (fixed + at_most) / losing
    return 1 + min(once_capped_s, now_s + owing / (losing - growing) if losing > growing else inf) // 1


def expected_at_s(
    state: RegionState, preemptor: Preemptor, victims: Collection[Victim], taken_gpus: int, now_s: float
) -> float:
    """Returns when the stops will pay, if the victims that save on timers do so as expected."""
    saves_s = [
        next_save_s(victim.attempt, now_s) or inf
        for victim in victims
        if victim.attempt.unsaved_since_s < inf
    ]
    saved_s = max([pays_at_s(state, preemptor, victims, taken_gpus, now_s, once_saved=True), *saves_s])
    return min(pays_at_s(state, preemptor, victims, taken_gpus, now_s), saved_s if saves_s else inf)
