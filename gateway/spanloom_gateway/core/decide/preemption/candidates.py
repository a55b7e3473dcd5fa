"""The rules of who may be evicted for whom: by floor, class, priority, fair share, reservation and repair."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum, auto
from functools import cached_property

from spanloom_gateway.core.decide.booking import min_charges
from spanloom_gateway.core.decide.preemption.fair_share import is_peer_past_min_run, richer_leaves
from spanloom_gateway.core.decide.preemption.preemptor import Preemptor
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.state.accounts import ROOT, Account
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.queue import Reservation
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.saving import cannot_save, restart_s
from spanloom_gateway.core.state.tenancy import GangKey, can_shrink
from spanloom_gateway.core.topology.bits import members


class Right(Enum):
    """Why a gang may be stopped."""

    OWED = auto()  # to a floor, a booking, a higher class, or a higher priority in its own tenant
    BACKFILL = auto()  # it started past the preemptor's reservation
    REPAIR = auto()  # it is smaller, and the preemptor has lost nodes to a fault
    SURPLUS = auto()  # it is of the same tenant and rank, and runs above its least size
    FAIR_SHARE = auto()
    MOVE = auto()  # it may only be moved


UNCONDITIONAL = (Right.OWED, Right.MOVE)  # the others are optional: such a stop must pay


def preemptor_of(
    state: RegionState, job: Job, demand: Demand, fits_floor: bool, now_s: float
) -> Preemptor | None:
    """Returns None if the hardware could never hold this demand."""
    if (charge := next(iter(state.federation.cached(min_charges, demand).values()), None)) is None:
        return None
    has_fault = job.attempt is not None and job.attempt.fault is not None
    # A fault costs the job a restart, whatever it does next.
    since_s = now_s - restart_s(job) if has_fault else job.waiting_since_s
    followers = len(bucket.jobs) - 1 if (bucket := state.queue.bucket_of.get(job)) else 0
    is_recovering, account = has_fault or job in state.reservations.recovering, state.accounts[job.tenant]
    return Preemptor(
        job, account, demand.gpus, charge, fits_floor, is_recovering, since_s, followers * demand.gpus
    )


class Candidates:
    """The gangs that one preemptor may evict or move, other than those of the `handled` jobs."""

    def __init__(
        self,
        state: RegionState,
        preemptor: Preemptor,
        now_s: float,
        handled: Collection[Job],
        rights: Collection[Right] = frozenset(Right),
        movable: Collection[Attempt] = (),
        borrowers: Collection[Attempt] = (),
    ) -> None:
        """`borrowers` run on nodes that the calendar gives to the preemptor's tenant."""
        self.preemptor = preemptor
        self._borrowers = borrowers
        self.movable = movable
        self._state = state
        self._now_s = now_s
        self._handled = handled
        self._rights = rights
        self._excluded: set[Attempt] = set()
        job = preemptor.job
        self._outranked = {leaf.path for leaf in _outranked_leaves(state, preemptor) if Right.OWED in rights}
        self._richer = (
            {leaf.path for leaf in richer_leaves(state, preemptor, now_s)}
            if Right.FAIR_SHARE in rights
            else set()
        )
        self._backfill = set(_backfill_of(state, job, now_s) if Right.BACKFILL in rights else ())
        self._repairs = preemptor.is_recovering and Right.REPAIR in rights
        self._takes_surplus = (
            Right.SURPLUS in rights and preemptor.gpus == job.sizes[0] and preemptor.account.elastic_gangs > 0
        )

    def __bool__(self) -> bool:
        return bool(
            self._outranked
            or self._richer
            or self._backfill
            or self._repairs
            or self._takes_surplus
            or self.movable
            or self._borrowers
        )

    @property
    def has_peers(self) -> bool:
        return bool(self._richer)

    @property
    def has_owed(self) -> bool:
        return bool(self._outranked)

    def exclude(self, gang: Attempt) -> None:
        self._excluded.add(gang)

    @cached_property
    def groups(self) -> list[tuple[GangKey, Collection[Attempt]]]:
        """Groups of gangs that include every candidate."""
        index, named = self._state.tenancy.gang_index, self._backfill.union(self.movable, self._borrowers)
        tenants = self._outranked | self._richer | {self.preemptor.job.tenant}
        return [
            (key, found)
            for tenant in sorted(index.by_tenant if self._repairs or named else tenants)
            for key, gangs in index.by_tenant.get(tenant, {}).items()
            if (found := gangs if self._may_include(key) else named and gangs.keys() & named)
        ]

    def _may_include(self, key: GangKey) -> bool:
        preemptor, account = self.preemptor, self._state.accounts[key.tenant]
        if account is preemptor.account:
            is_lower = (key.class_rank, key.priority) < preemptor.job.rank
            return (is_lower and self.has_owed) or self._repairs or (self._takes_surplus and key.can_shrink)
        is_wholly_protected = (
            account.floor and not key.can_shrink and self._state.tenancy.protection(account).covers_all
        )
        return (
            key.tenant in self._outranked or key.tenant in self._richer or self._repairs
        ) and not is_wholly_protected

    def gpus_in(self, is_wanted: Callable[[tuple[str, str]], bool]) -> int:
        """Returns an upper bound on the GPUs that the candidates could free in some pools."""
        return sum(gpus for pool, gpus in self._gpus_by_pool.items() if is_wanted(pool))

    @cached_property
    def _gpus_by_pool(self) -> Counter[tuple[str, str]]:
        gpus = Counter[tuple[str, str]]()
        for key, gangs in self.groups:
            count, only_here = len(gangs), key.pool[:1]
            if not self._may_include(
                key
            ):  # a gang that must stay in its cluster frees nothing there by moving
                count = sum(
                    gang in self._backfill or gang in self._borrowers or gang.job.demand.clusters != only_here
                    for gang in gangs
                )
            gpus[key.pool] += key.gpus * count
        return gpus

    def of(self, gang: Attempt) -> tuple[Right, int] | None:
        """Applies the rules to one gang. Returns why it may be stopped, and the GPUs that it must keep."""
        state, job, preemptor = self._state, gang.job, self.preemptor
        is_out_of_reach = job in self._handled or (state.silent and not state.is_reachable(gang))
        if is_out_of_reach or not job.spec.preemptible or gang in self._excluded:
            return None
        is_own, account = job.tenant == preemptor.job.tenant, state.tenancy.accounts[job.tenant]
        if state.calendar and not is_own:
            if gang in self._borrowers:
                return Right.OWED, 0
            if state.calendar.shelters(gang):
                return None
        if right := self._right_to(gang, is_own):
            protected = state.tenancy.protection(account).protected_gpus.get(gang) if account.floor else None
            if protected is None or (is_own and right is Right.OWED and preemptor.fits_floor):
                return right, 0
            if protected < gang.gpus:
                return right, protected
        is_equal = is_own and self._takes_surplus and job.rank == preemptor.job.rank
        if is_equal and can_shrink(gang) and job.kind.name == "job":
            return Right.SURPLUS, job.sizes[0]
        return (Right.MOVE, 0) if gang in self.movable else None

    def _right_to(self, gang: Attempt, is_own: bool) -> Right | None:
        job, other = self.preemptor.job, gang.job
        lead = job.class_rank - other.class_rank or is_own * (job.priority - other.priority)
        if other.tenant in self._outranked and (lead > 0 or (self.preemptor.fits_floor and not is_own)):
            return Right.OWED
        if gang in self._backfill:
            return Right.BACKFILL
        # An equal would take an elastic job's surplus straight back.
        least_lead = is_own and self.preemptor.gpus > job.sizes[0]
        if self._repairs and lead >= least_lead and other.spec.gpus < self.preemptor.gpus:
            return Right.REPAIR
        is_peer = other.tenant in self._richer and is_peer_past_min_run(self._state, gang, job, self._now_s)
        return Right.FAIR_SHARE if is_peer else None

    def floor_covers(self, count: int, charge: Amounts) -> bool:
        """Whether the preemptor's floor would protect `count` jobs like it, each so charged."""
        job, protection = self.preemptor.job, self._state.tenancy.protection(self.preemptor.account)
        total, gpus = {resource: amount * count for resource, amount in charge.items()}, job.spec.gpus * count
        return protection.would_protect(job, gpus, total) == gpus

    def holds_for(self, count: int, gang: Attempt, charge: Amounts) -> bool:
        """Whether a candidate would still be one for `count` jobs like the preemptor, each so charged."""
        tenancy, preemptor, job, other = self._state.tenancy, self.preemptor, self.preemptor.job, gang.job
        if preemptor.fits_floor:
            if self.floor_covers(count, charge):
                return True
            if other.tenant == job.tenant or not job.spec.preemptible:
                return False
        if other.tenant == job.tenant:
            return other.rank < job.rank
        if other.class_rank != job.class_rank or other.tenant not in self._richer:
            return other.class_rank < job.class_rank
        ours, theirs = preemptor.account.competing_branches(tenancy.accounts[other.tenant])
        total = {resource: amount * count for resource, amount in charge.items()}
        left = {resource: -amount for resource, amount in total.items()}
        return tenancy.share_with(ours, total, total) <= tenancy.share_with(theirs, left, total)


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


def _backfill_of(state: RegionState, holder: Job, now_s: float) -> Iterator[Attempt]:
    """Yields the gangs placed after the holder's reservations, except those that outrank it.

    One that cannot save was placed out of the holder's way, so it counts only once the holder is overdue.
    """
    has_preempted_peer = holder.id in state.jobs.preempted_peers
    is_overdue = now_s >= overdue_at_s(state, holder)
    for reservation in state.reservations.of(holder):
        for gang in _placed_after(state, reservation):
            job = gang.job
            is_peer = (
                has_preempted_peer and job.class_rank == holder.class_rank and job.tenant != holder.tenant
            )
            if (is_overdue or not cannot_save(job)) and not is_peer and not goes_before(job, holder):
                yield gang


def overdue_at_s(state: RegionState, job: Job) -> float:
    """Returns when a job has waited so long that unsaved work may no longer keep it waiting."""
    return job.waiting_since_s + state.config.policy.unsaved_protection_s


def _placed_after(state: RegionState, reservation: Reservation) -> Iterable[Attempt]:
    if reservation.tenant == ROOT:
        return reservation.backfill
    branch = state.accounts.get(reservation.tenant)
    leaves = (state.tenancy.leaves[at] for at in members(branch.leaves if branch else 0))
    return (gang for leaf in leaves for gang in leaf.gangs if gang.serial > reservation.since)


def goes_before(job: Job, holder: Job) -> bool:
    """Whether the job is tried before a reservation's holder in any case."""
    if job.class_rank != holder.class_rank or job.tenant == holder.tenant:
        return job.queue_key < holder.queue_key
    return job.was_hit_by_fault
