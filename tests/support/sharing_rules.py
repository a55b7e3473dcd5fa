"""The promises of sharing, checked round by round by plain code that takes none of the round's shortcuts."""

from collections import Counter
from itertools import combinations

from spanloom_gateway.core.commands import Schedule
from spanloom_gateway.core.decide.booking import Booking, find_booking, floor_claim
from spanloom_gateway.core.decide.scheduler.nomination import by_preempting, in_free_room
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.placement.search import find_placement
from spanloom_gateway.core.state.job import Phase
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
        self._record = []
        super().__init__(where)

    def record(self, event):
        assert len(self.events) < _MAX_EVENTS, "the region never comes to rest"
        assert not isinstance(event, PartRefused), "an edge was asked for GPUs that were not free"
        super().record(event)
        if isinstance(event, ClaimCleared | GangPlaced) and event.hold_by_s is not None:
            self._record.append(self.state.attempts[event.attempt])

    def command(self, command):
        acted = super().command(command)
        while self._record:
            check_ceilings(self.state, self._record.pop())
        if acted:
            check(self.state)
        elif command == Schedule():
            self._at_rest(self)
        return acted


def check_ceilings(state, newcomer):
    """A ceiling may be lowered under what runs, so the test is of each gang as its edges are told of it."""
    for account in state.accounts[newcomer.job.tenant].lineage:
        used = Counter()
        for gang in state.attempts.values():
            if gang.phase is not Phase.CLAIMED and account in state.accounts[gang.job.tenant].lineage:
                used.update(gang.charge)
        for resource in account.ceiling.keys() & newcomer.charge.keys():
            assert used[resource] <= account.ceiling[resource], (
                f"{newcomer.id} passes {account.path}'s ceiling"
            )


def waiting_jobs(state):
    return [job for job in state.jobs.by_age if job.is_waiting]


def check_nothing_could_start(world):
    """Of equal jobs of one tenant, only the oldest is tried."""
    state = world.state
    for job in [line.jobs[0] for lines in state.queue.by_leaf.values() for line in lines]:
        account = state.accounts[job.tenant]
        claim = floor_claim(state, account, job)
        for way in [claim] * bool(claim) + [None] * job.spec.preemptible:
            with Transaction(state, world.clock.now_s, find_placement) as tx:
                assert not isinstance(in_free_room(tx, job, way), Nomination), f"{job.id} has room"
                assert by_preempting(tx, job, way) is None, f"{job.id} could evict"


class FloorWatch:
    """A job inside its floor starts within one grace, or no set of lawful victims would make room."""

    def __init__(self):
        self.claims = self.blocked = 0
        self._owed_since_s = {}

    def __call__(self, world):
        state, now_s = world.state, world.clock.now_s
        owed = [
            gang.job
            for gang in state.attempts.claims
            if gang is gang.job.attempt and _is_protected(state, gang)
        ]
        self.claims += len(set(owed) - self._owed_since_s.keys())
        self._owed_since_s = {job: self._owed_since_s.get(job, now_s) for job in owed}
        for job, since_s in self._owed_since_s.items():
            assert now_s - since_s <= state.config.policy.most_grace_s, f"{job.id} waits beyond a grace"
        for job in waiting_jobs(state):
            if claim := floor_claim(state, state.accounts[job.tenant], job):
                self.blocked += 1
                assert not _some_victims_would_do(state, job, claim), f"{job.id} is denied its floor"
                reason = world.job(job.id).reason
                assert reason.code in ("floor_blocked", "at_ceiling", "never_fits", "over_ceiling"), reason


def _is_protected(state, gang):
    return gang in state.tenancy.protection(state.accounts[gang.job.tenant]).protected_gpus


def _some_victims_would_do(state, job, claim):
    """Tries every set of whole victims or, where they are many, the set of all."""
    rank = (job.class_rank, job.priority)
    lawful = [
        gang
        for gang in state.attempts.values()
        if gang.is_active and gang.job.spec.preemptible
        if (
            (gang.job.class_rank, gang.job.priority) < rank
            if gang.job.tenant == job.tenant
            else not _is_protected(state, gang)
        )
    ]
    counts = range(len(lawful) + 1) if len(lawful) <= _MAX_GANGS_IN_EVERY_SUBSET else [len(lawful)]
    for victims in (each for count in counts for each in combinations(lawful, count)):
        with Trial(state.tenancy) as trial:
            for gang in (*state.attempts.leaving, *victims):
                trial.release(gang.footprint)
                trial.charge(state.accounts[gang.job.tenant], gang.charge, -1)
            found = find_booking(state.federation, state.accounts[job.tenant], claim.demand, find_placement)
            if isinstance(found, Booking):
                return True
    return False
