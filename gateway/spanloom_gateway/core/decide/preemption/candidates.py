"""The rules of who may be evicted for whom: by floor, class, priority, fair share and reservation."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from operator import attrgetter

from msgspec import Struct

from spanloom_gateway.core.decide.booking import min_charges
from spanloom_gateway.core.decide.drf import richest_leaves
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.state.accounts import ROOT, Account
from spanloom_gateway.core.state.floors import is_within_floor
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.queue import Reservation
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_gateway.core.topology.bits import members

_RICHEST_LEAVES = 8  # that fair share may take from, and one more for each GPU wanted


class Preemptor(Struct, frozen=True):
    """A waiting job that looks for victims."""

    job: Job
    account: Account
    charge: Amounts  # the least that it would be charged
    fits_floor: bool


class Candidate(Struct, frozen=True):
    """A gang that the preemptor may evict."""

    attempt: Attempt
    protected_gpus: int  # an elastic gang may only be shrunk, to no less than its floor protects
    for_fair_share: bool


def preemptor_of(state: RegionState, job: Job, demand: Demand, fits_floor: bool) -> Preemptor | None:
    """Returns None if the hardware could never hold this demand."""
    charge = next(iter(state.federation.cached(min_charges, demand).values()), None)
    return None if charge is None else Preemptor(job, state.accounts[job.tenant], charge, fits_floor)


def might_preempt(state: RegionState, job: Job) -> bool:
    """Rules out, quickly, a job outside its floor that can have no candidates."""
    account = state.accounts[job.tenant]
    others_run = len(account.gangs) < state.tenancy.gangs_by_class.total()
    return others_run or _outranks_own_gang(account, job) or bool(state.reservations.of(job))


class Candidates:
    """Finds the gangs that one preemptor may evict, other than those of the `handled` jobs."""

    def __init__(
        self, state: RegionState, preemptor: Preemptor, now_s: float, handled: Collection[Job]
    ) -> None:
        self._state = state
        self._preemptor = preemptor
        self._now_s = now_s
        self._handled = handled
        self._outranked = {leaf.path: leaf for leaf in _outranked_leaves(state, preemptor)}
        self._richer = {leaf.path: leaf for leaf in _richer_leaves(state, preemptor, now_s)}
        self._backfill: set[Attempt] = set()

    @property
    def max_count(self) -> int:
        """An upper bound on the number of candidates."""
        return len(self._backfill) + sum(
            len(leaf.gangs) for leaf in (self._outranked | self._richer).values()
        )

    def include_backfill(self) -> None:
        """Adds the gangs that started past the preemptor's reservations."""
        self._backfill.update(_backfill_of(self._state, self._preemptor.job))

    def may_include(self, tenant: str) -> bool:
        return tenant in self._outranked or tenant in self._richer or bool(self._backfill)

    def all(self) -> list[Candidate]:
        leaves = (self._outranked | self._richer).values()
        return self.among(self._backfill.union(*(leaf.gangs for leaf in leaves)))

    def among(self, gangs: Iterable[Attempt]) -> list[Candidate]:
        """Returns the candidates among these gangs, oldest first."""
        return sorted(filter(None, map(self.of, gangs)), key=attrgetter("attempt.job.number"))

    def of(self, gang: Attempt) -> Candidate | None:
        """Applies the rules to one gang."""
        state, job, preemptor = self._state, gang.job, self._preemptor
        is_own = job.tenant == preemptor.job.tenant
        if is_own:
            is_outranked = job.rank < preemptor.job.rank
        else:
            is_outranked = preemptor.fits_floor or job.class_rank < preemptor.job.class_rank
        for_fair_share = not is_outranked and gang not in self._backfill
        if for_fair_share and not (
            job.tenant in self._richer and _is_peer_past_min_run(state, gang, preemptor.job, self._now_s)
        ):
            return None
        if not job.spec.preemptible or job in self._handled or not state.is_reachable(gang):
            return None
        protected = state.tenancy.protection(state.accounts[job.tenant]).protected_gpus.get(gang)
        if protected is None or (is_own and is_outranked and preemptor.fits_floor):
            return Candidate(gang, 0, for_fair_share)
        return Candidate(gang, protected, for_fair_share) if protected < gang.gpus else None


def yields_to_all(
    tenancy: Tenancy, preemptor: Preemptor, candidate: Candidate, charge: Amounts, count: int
) -> bool:
    """Whether a candidate would still be one for `count` jobs like the preemptor, each with this charge."""
    job, other = preemptor.job, candidate.attempt.job
    total, gpus = {resource: amount * count for resource, amount in charge.items()}, job.spec.gpus * count
    if preemptor.fits_floor:
        if tenancy.protection(preemptor.account).would_protect(job, gpus, total) == gpus:
            return True
        if other.tenant == job.tenant or not job.spec.preemptible:
            return False
    if other.tenant == job.tenant:
        return other.rank < job.rank
    if not candidate.for_fair_share:
        return other.class_rank < job.class_rank
    ours, theirs = preemptor.account.competing_branches(tenancy.accounts[other.tenant])
    lost = {resource: -amount for resource, amount in total.items()}
    return tenancy.share_with(ours, total, total) <= tenancy.share_with(theirs, lost, total)


def _outranks_own_gang(account: Account, job: Job) -> bool:
    return any(rank < job.rank for rank in account.gangs_by_rank)


def _outranked_leaves(state: RegionState, preemptor: Preemptor) -> Iterator[Account]:
    """Yields the tenants with a gang that the preemptor's floor, class or priority outranks."""
    tenancy, job, account = state.tenancy, preemptor.job, preemptor.account
    if _outranks_own_gang(account, job):
        yield account
    if preemptor.fits_floor or tenancy.runs_class_below(job.class_rank):
        for leaf in tenancy.leaves:
            if leaf is not account and any(
                preemptor.fits_floor or class_rank < job.class_rank for class_rank, _ in leaf.gangs_by_rank
            ):
                yield leaf


def _backfill_of(state: RegionState, holder: Job) -> Iterator[Attempt]:
    """Yields the gangs placed after the holder's reservations, but for those that went ahead by right."""
    has_preempted_peer = holder.id in state.jobs.preempted_peers
    for reservation in state.reservations.of(holder):
        for gang in _placed_after(state, reservation):
            is_peer = gang.job.class_rank == holder.class_rank and gang.job.tenant != holder.tenant
            if not (has_preempted_peer and is_peer) and not _goes_before(gang.job, holder):
                yield gang


def _placed_after(state: RegionState, reservation: Reservation) -> Iterable[Attempt]:
    if reservation.tenant == ROOT:
        return reservation.backfill
    branch = state.accounts.get(reservation.tenant)
    leaves = (state.tenancy.leaves[at] for at in members(branch.leaves if branch else 0))
    return (gang for leaf in leaves for gang in leaf.gangs if gang.serial > reservation.since)


def _goes_before(job: Job, holder: Job) -> bool:
    """Whether the job is tried before a reservation's holder in any case."""
    if job.class_rank != holder.class_rank or job.tenant == holder.tenant:
        return job.queue_key < holder.queue_key
    return job.was_hit_by_fault


def _richer_leaves(state: RegionState, preemptor: Preemptor, now_s: float) -> Iterator[Account]:
    """Yields the tenants from which the preemptor may take peers, which are gangs of its own class."""
    tenancy, job, models = state.tenancy, preemptor.job, preemptor.job.demand.models
    # Floors, classes and priorities evict only downwards. Between peers, this limit is what ends evictions.
    if preemptor.fits_floor or job.id in state.jobs.preempted_peers:
        return
    leaves = (
        leaf
        for leaf in _leaves_of_richer_branches(tenancy, preemptor)
        if models is None
        or any(f"gpus/{model}" in leaf.active for model in models)
        or preemptor.account.has_ceiling
    )
    for leaf in islice(leaves, _RICHEST_LEAVES + preemptor.charge.get("gpus", 0) // 1000):
        has_peer = any(_is_peer_past_min_run(state, gang, job, now_s) for gang in leaf.gangs)
        if has_peer and stays_richer(tenancy, preemptor, leaf):
            yield leaf


def _leaves_of_richer_branches(tenancy: Tenancy, preemptor: Preemptor) -> Iterator[Account]:
    """Yields distant branches' leaves before those of near relatives, and the richest first."""
    for ours in reversed(preemptor.account.lineage):
        if ours.parent is None or len(ours.parent.children) == 1:
            continue
        after = tenancy.share_with(ours, preemptor.charge, preemptor.charge)
        for other in reversed(tenancy.children_by_share(ours.parent)):
            if tenancy.share(other) <= after:
                break
            if other is not ours and not is_within_floor(other, preemptor.charge):
                yield from richest_leaves(tenancy, other)


def _is_peer_past_min_run(state: RegionState, gang: Attempt, job: Job, now_s: float) -> bool:
    # A claim that follows its job's own gang is as old as that gang's run.
    run = gang.job.runs[-1] if gang is gang.job.successor else gang.run
    if gang.job.class_rank != job.class_rank or run is None:
        return False
    return gang.job.kind.started_s(run) + state.config.policy.min_run_s <= now_s


def next_min_run_end_s(state: RegionState, now_s: float) -> float | None:
    """Returns when a gang will next have run long enough to be evicted for fair share."""
    min_run_s, starts_s = state.config.policy.min_run_s, state.attempts.recent_starts_s
    at = bisect_right(starts_s, now_s, key=lambda start_s: start_s + min_run_s)
    return starts_s[at] + min_run_s if at < len(starts_s) else None


def stays_richer(tenancy: Tenancy, preemptor: Preemptor, victim: Account) -> bool:
    """Whether the victim's branch has more weighted share than the preemptor's would have with the job."""
    ours, theirs = preemptor.account.competing_branches(victim)
    charge = preemptor.charge
    is_richer = tenancy.share_with(ours, charge, charge) < tenancy.share_with(theirs, {}, charge)
    return is_richer and not is_within_floor(theirs, charge)


def could_evict_back(tenancy: Tenancy, preemptor: Preemptor, victim: Account, lost: Amounts) -> bool:
    """Whether fair share would let the victim evict the preemptor in turn. Ask with all victims removed."""
    ours, theirs = preemptor.account.competing_branches(victim)
    return tenancy.share_with(theirs, lost, lost) < tenancy.share_with(ours, preemptor.charge, lost)
