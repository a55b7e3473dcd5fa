"""Checks the guarantees of sharing after each round, by plain code with none of the scheduler's shortcuts."""

from collections import Counter
from itertools import combinations

from spanloom_gateway.core.commands import Schedule
from spanloom_gateway.core.decide.booking import Booking, find_booking, floor_claim
from spanloom_gateway.core.decide.scheduler.nomination import by_preempting, in_free_room
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.placement.search import find_placement
from spanloom_gateway.core.state.job import Phase
from spanloom_gateway.core.state.saving import cannot_save
from spanloom_schemas.log.decisions import ClaimCleared, GangPlaced
from spanloom_schemas.log.observations import PartRefused
from tests.support.invariants import check
from tests.support.regions import RecordedWorld

_MAX_EVENTS = 3000
_MAX_GANGS_IN_EVERY_SUBSET = 6


class WatchedWorld(RecordedWorld):
    """Checks the books and the ceilings as it goes, and calls `at_rest` when a round finds nothing to do."""

    def __init__(self, where, at_rest=lambda world: None):
        self._at_rest = at_rest
        self._unchecked = []
        super().__init__(where)

    def record(self, event):
        assert len(self.events) < _MAX_EVENTS, "the region never comes to rest"
        assert not isinstance(event, PartRefused), "an edge was asked for GPUs that were not free"
        super().record(event)
        if isinstance(event, ClaimCleared | GangPlaced) and event.hold_by_s is not None:
            self._unchecked.append(self.state.attempts[event.attempt])

    def command(self, command):
        acted = super().command(command)
        while self._unchecked:
            check_ceilings(self.state, self._unchecked.pop())
        if acted:
            check(self.state)
        elif command == Schedule():
            self._at_rest(self)
        return acted


def check_ceilings(state, placed):
    """Checks one gang as it is sent to its edges. Older gangs may pass a ceiling that was since lowered."""
    for account in state.accounts[placed.job.tenant].lineage:
        used = Counter()
        for gang in state.attempts.values():
            if gang.phase is not Phase.CLAIMED and account in state.accounts[gang.job.tenant].lineage:
                used.update(gang.charge)
        for resource in account.ceiling.keys() & placed.charge.keys():
            assert used[resource] <= account.ceiling[resource], f"{placed.id} passes {account.path}'s ceiling"


def waiting_jobs(state):
    return [job for job in state.jobs.by_age if job.is_waiting]


def check_nothing_could_start(world):
    """Checks that no waiting job has room or could preempt. Of equal jobs, it tries only the oldest."""
    state = world.state
    for job in [line.jobs[0] for lines in state.queue.by_leaf.values() for line in lines]:
        account = state.accounts[job.tenant]
        claim = floor_claim(state, account, job)
        for request in [claim] * bool(claim) + [None] * (
            job.spec.preemptible and not _may_be_held_back(world, job)
        ):
            with Transaction(state, world.clock.now_s, find_placement) as tx:
                assert not isinstance(in_free_room(tx, job, request), Nomination), f"{job.id} has room"
                assert by_preempting(tx, job, request) is None, f"{job.id} could evict"


def _may_be_held_back(world, job):
    """Whether the job cannot save, and has yet to wait out another job's reservation."""
    now_s, since_s = world.clock.now_s, job.waiting_since_s
    protection_s = world.state.config.policy.unsaved_protection_s
    holders = [held.job for held in world.state.reservations.by_key.values()]
    ends_s = (
        since_s + protection_s
        if since_s < holder.waiting_since_s
        else holder.waiting_since_s + 4 * protection_s
        for holder in holders
    )
    return cannot_save(job) and job not in holders and any(now_s < end_s for end_s in ends_s)


class FloorWatch:
    """Checks that a job inside its floor starts within one grace, unless no victims would make room."""

    def __init__(self):
        self.claims = self.blocked = 0
        self._claimed_since_s = {}

    def __call__(self, world):
        state, now_s = world.state, world.clock.now_s
        claimants = [
            gang.job
            for gang in state.attempts.claims
            if gang is gang.job.attempt and _is_protected(state, gang)
        ]
        self.claims += len(set(claimants) - self._claimed_since_s.keys())
        self._claimed_since_s = {job: self._claimed_since_s.get(job, now_s) for job in claimants}
        for job, since_s in self._claimed_since_s.items():
            assert now_s - since_s <= state.config.policy.most_grace_s, f"{job.id} waits beyond a grace"
        for job in waiting_jobs(state):
            if claim := floor_claim(state, state.accounts[job.tenant], job):
                self.blocked += 1
                assert not _some_victims_make_room(state, job, claim), f"{job.id} is denied its floor"
                reason = world.job(job.id).reason
                assert reason.code in ("floor_blocked", "at_ceiling", "never_fits", "over_ceiling"), reason


def _is_protected(state, gang):
    return gang in state.tenancy.protection(state.accounts[gang.job.tenant]).protected_gpus


def _some_victims_make_room(state, job, claim):
    """Tries every set of whole victims or, where they are many, the set of all."""
    rank = (job.class_rank, job.priority)
    candidates = [
        gang
        for gang in state.attempts.values()
        if gang.is_active and gang.job.spec.preemptible
        if (
            (gang.job.class_rank, gang.job.priority) < rank
            if gang.job.tenant == job.tenant
            else not _is_protected(state, gang)
        )
    ]
    counts = (
        range(len(candidates) + 1) if len(candidates) <= _MAX_GANGS_IN_EVERY_SUBSET else [len(candidates)]
    )
    for victims in (each for count in counts for each in combinations(candidates, count)):
        with Trial(state.tenancy) as trial:
            for gang in (*state.attempts.leaving, *victims):
                trial.release(gang.footprint)
                trial.charge(state.accounts[gang.job.tenant], gang.charge, -1)
            found = find_booking(state.federation, state.accounts[job.tenant], claim.demand, find_placement)
            if isinstance(found, Booking):
                return True
    return False
