"""Floors: what each tenant is guaranteed, and the test of which gangs fit inside that."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter

from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.exclusive import ExclusiveCharge, ExclusiveNodes
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.resources import Amounts, amounts_of
from spanloom_schemas.spec.region import CLASSES

_ONE_MODEL = "gpus/"
# What is left of a floor for the models that it does not name, so that they cannot use up a named one's.
OTHER_MODELS = "gpus/*"

_Key = tuple[bool, int, int, int]  # the order in which gangs fill a floor
_Entry = tuple[_Key, int, Attempt]  # with the attempt's number
_FIRST: _Key = (False, -len(CLASSES), 0, 0)
_AFTER_NON_PREEMPTIBLE: _Key = (False, 1, 0, 0)


class Protection:
    """Tests which of one tenant's gangs lie inside its floor, and whether a waiting job would.

    Gangs fill the floor in order: non-preemptible ones first, then by class, priority and age.
    All that this class holds is a cache, worked out from the account's gangs.
    """

    def __init__(self, account: Account) -> None:
        self._account = account
        self._ordered: list[_Entry] | None = None  # all the gangs, kept sorted once they have been needed
        self._tested: dict[Attempt, Amounts] = {}  # their charges, as far as the floor has been filled
        self._keys: list[_Key] = []  # of the protected ones
        self._left: list[Amounts] = [account.floor]  # of the floor, before each of those and after the last
        self._protected_gpus: dict[Attempt, int] = {}  # in their order
        self._stale_from: _Key | None = _FIRST  # the floor must be filled again from here on
        self._nodes = ExclusiveNodes()  # of the protected ones
        self._has_nodes = False

    @property
    def protected_gpus(self) -> dict[Attempt, int]:
        """The GPUs of each gang that lie inside the floor. An elastic gang may be only partly inside."""
        if self._stale_from is not None and self._account.floor:
            self._fill_floor(self._stale_from)
            self._stale_from = None
        return self._protected_gpus

    @property
    def covers_all(self) -> bool:
        return len(self.protected_gpus) == len(self._account.gangs)

    def would_protect(self, job: Job, gpus: int, charge: Amounts) -> int | None:
        """Returns the GPUs that would be inside the floor if the job ran at this size, or None if none."""
        floor, active = self._account.floor, self._account.active
        if isinstance(charge, ExclusiveCharge):
            charge = (self._nodes if self.protected_gpus else ExclusiveNodes()).added_by(charge)
        amounts = tested_by_floor(floor, charge)
        # With room for it after everything, the order does not matter.
        if OTHER_MODELS not in amounts and all(
            active.get(key, 0) + amounts[key] <= floor[key] for key in amounts
        ):
            return gpus if amounts else None
        if not self.protected_gpus:
            return _largest_that_fits(job, gpus, amounts, floor)
        # A job that cannot be evicted must not push out another such, whichever is older.
        key = _key(job) if job.spec.preemptible else _AFTER_NON_PREEMPTIBLE
        return _largest_that_fits(job, gpus, amounts, self._left[bisect_left(self._keys, key)])

    def add(self, gang: Attempt) -> None:
        """Notes a new gang. The cached answer still holds if the gang lies outside the floor."""
        if self._ordered is None:
            return
        insort(self._ordered, entry := _entry(gang))
        left, amounts = self._left[bisect_right(self._keys, entry[0])], self._test(gang)
        if gang.placement.sole_tenant or _largest_that_fits(gang.job, gang.gpus, amounts, left) is not None:
            self._mark_stale(entry[0])

    def remove(self, gang: Attempt) -> None:
        if self._ordered is not None:
            del self._ordered[bisect_left(self._ordered, (_key(gang.job), gang.id.number))]
            self._tested.pop(gang, None)
        if gang in self._protected_gpus:
            self._mark_stale(_key(gang.job))

    def _mark_stale(self, key: _Key) -> None:
        # An exclusive gang's charge depends on those before it, whose nodes are not kept step by step.
        self._stale_from = _FIRST if self._has_nodes else min(key, self._stale_from or key)

    def _test(self, gang: Attempt) -> Amounts:
        amounts = self._tested[gang] = tested_by_floor(self._account.floor, gang.charge)
        return amounts

    def _empty_floor(self, start: _Key) -> None:
        kept = bisect_left(self._keys, start)
        while len(self._protected_gpus) > kept:
            self._protected_gpus.popitem()
        del self._keys[kept:], self._left[kept + 1 :]
        if not kept:
            self._left = [self._account.floor]
        self._nodes, self._has_nodes = ExclusiveNodes(), False

    def _fill_floor(self, start: _Key) -> None:
        """Keeps what was found for the gangs before `start`, so that a new job costs only its own test."""
        if self._ordered is None:
            self._ordered = sorted(map(_entry, self._account.gangs))
        self._empty_floor(start)
        left = self._left[-1]
        if self._keys and not any(left.values()):
            return
        for at in range(bisect_left(self._ordered, (start,)), len(self._ordered)):
            key, _, gang = self._ordered[at]
            amounts = self._tested.get(gang) or self._test(gang)
            if isinstance(gang.charge, ExclusiveCharge):
                amounts = tested_by_floor(self._account.floor, self._nodes.added_by(gang.charge))
            gpus = _largest_that_fits(gang.job, gang.gpus, amounts, left)
            if gpus is None:
                continue
            if isinstance(gang.charge, ExclusiveCharge) and gpus == gang.gpus:
                self._nodes.count(gang.charge, 1)
                self._has_nodes = True
            left = left.copy()
            for resource, amount in amounts.items():
                left[resource] -= amount * gpus // gang.gpus if gpus else amount
            self._keys.append(key)
            self._left.append(left)
            self._protected_gpus[gang] = gpus
            if not any(left.values()) and not self._nodes.idle:
                return


def _entry(gang: Attempt) -> _Entry:
    return (_key(gang.job), gang.id.number, gang)


def _key(job: Job) -> _Key:
    return (job.spec.preemptible, -job.class_rank, -job.priority, job.number)


def _largest_that_fits(job: Job, gpus: int, amounts: Amounts, left: Amounts) -> int | None:
    """Returns the largest of the job's sizes, up to `gpus`, at which its part of `amounts` fits `left`."""
    if not amounts:
        return None
    limit = gpus
    for resource, amount in amounts.items():
        if amount > left[resource]:
            limit = min(limit, left[resource] * gpus // amount if gpus else -1)
    if limit == gpus:
        return gpus
    return job.sizes[bisect_right(job.sizes, limit) - 1] if limit >= job.sizes[0] else None


def tested_by_floor(floor: Amounts, charge: Amounts) -> Amounts:
    """Returns the part of a charge that the floor names. If it is empty, the floor does not cover the job."""
    amounts = {resource: amount for resource, amount in charge.items() if resource in floor}
    if OTHER_MODELS in floor and "gpus" in charge and not any(key.startswith(_ONE_MODEL) for key in amounts):
        amounts[OTHER_MODELS] = charge["gpus"]
    return amounts


def is_within_floor(account: Account, resources: Amounts) -> bool:
    """Whether the branch's floor names any of these resources, and it uses no more of them than that."""
    named = [resource for resource in resources if resource in account.floor]
    return bool(named) and all(account.active.get(key, 0) <= account.floor[key] for key in named)


def set_floors(root: Account, healthy: Amounts) -> dict[str, tuple[int, int]]:
    """Gives each branch its own floor and its part of its parent's, scaled down to the healthy hardware.

    Returns the resources that had to be scaled down, with what was promised and what there is.
    """
    promised: dict[Account, Amounts] = {}
    total = _sum_up(root, promised)
    short = {
        key: (amount, healthy.get(key, 0)) for key, amount in total.items() if amount > healthy.get(key, 0)
    }
    _hand_down(root, total, promised, short)
    return short


def _sum_up(account: Account, promised: dict[Account, Amounts]) -> Amounts:
    """Promises a branch its stated floor or, for a resource that it does not name, its children's."""
    below = Counter[str]()
    for child in account.children:
        below.update(_sum_up(child, promised))
    promised[account] = {**below, **amounts_of(account.tenant.floor)}
    return promised[account]


def _hand_down(
    account: Account, floor: Amounts, promised: dict[Account, Amounts], short: dict[str, tuple[int, int]]
) -> None:
    """Sets the branch's floor, and shares what no child is promised among the children by weight."""
    scaled = {
        key: amount * short[key][1] // short[key][0] if key in short else amount
        for key, amount in floor.items()
    }
    account.full_floor, account.floor = _with_other_models(floor), _with_other_models(scaled)
    weights = sum(child.weight for child in account.children)
    unassigned = {
        key: amount - sum(promised[child].get(key, 0) for child in account.children)
        for key, amount in floor.items()
    }
    for child in account.children:
        child_floor = dict(promised[child])
        for key, amount in unassigned.items():
            if amount > 0:
                child_floor[key] = child_floor.get(key, 0) + amount * child.weight // weights
        _hand_down(child, child_floor, promised, short)


def _with_other_models(floor: Amounts) -> Amounts:
    by_model = [amount for key, amount in floor.items() if key.startswith(_ONE_MODEL)]
    return floor | {OTHER_MODELS: max(floor.get("gpus", 0) - sum(by_model), 0)} if by_model else floor
