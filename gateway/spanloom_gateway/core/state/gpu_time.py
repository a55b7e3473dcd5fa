"""The ledger of GPU time. Each account holds rates, so neither an event nor a query visits other jobs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from spanloom_gateway.core.state.job import Job, Run
from spanloom_schemas.log.gang import EndedBy
from spanloom_schemas.log.gpu_time import Cause, Period, SavedLedger, SavedReading, TimeAccount

_NO_MODEL = ""  # a wait is for no model in particular
# The length of a step, and how many make the period. Each length is a multiple of the first.
PERIODS: dict[Period, tuple[int, int]] = {"hour": (120, 30), "day": (3600, 24), "month": (86400, 30)}
_SHORTEST_STEP_S = PERIODS["hour"][0]
_CAUSES: dict[EndedBy | None, Cause] = {
    "preempted": "eviction",
    "fault": "fault",
    "failed": "failure",
    "migrated": "move",
    "resized": "resize",
    "time_limit": "time_limit",
}


def cause_of(run: Run) -> Cause:
    if run.ended_by == "resized" and run.preempted_by:
        return "eviction"
    return _CAUSES.get(run.ended_by, "suspension")  # which ends a run as `cancelled`


def _measured_restart_s(job: Job) -> float:
    return job.saving.restart_s or 0


Accounts = Mapping[tuple[str, str], TimeAccount]  # by path and model


class Reading(NamedTuple):
    """The ledger at one time. Only a query brings the accounts up to it, so readings can share them."""

    at_s: float
    idle_per_gpu_s: float
    accounts: Accounts  # never changed


class Ledger:
    def __init__(self, from_s: float = 0, until_s: float = inf, *, keeps_history: bool = True) -> None:
        """It counts only the time between these two."""
        self.since_s = self.now_s = from_s
        self.until_s = until_s
        self.built_gpus = self.held_gpus = self.waiting_gpus = 0
        # Idle GPUs are shared among the jobs that wait. This is the share of one GPU that has always waited.
        self.idle_per_gpu_s: float = 0
        self.tenants: dict[tuple[str, str], TimeAccount] = defaultdict(TimeAccount)  # by path and model
        self.restart_s: Callable[[Job], float] = _measured_restart_s  # a simulation knows better
        self.history: dict[Period, list[Reading]] = {}  # at the ends of each period's latest steps
        self.next_reading_s: float = 0 if keeps_history else inf

    def advance(self, at_s: float) -> None:
        """Moves the clock on. It never goes back, though a new leader's may."""
        if at_s > self.now_s:
            if at_s >= self.next_reading_s:
                accounts = self.copy_accounts()
                self.history = {period: self.readings_until(period, at_s, accounts) for period in PERIODS}
                self.next_reading_s = (at_s // _SHORTEST_STEP_S + 1) * _SHORTEST_STEP_S
            self.now_s, self.idle_per_gpu_s = self.reading_at(at_s)

    def reading_at(self, at_s: float) -> tuple[float, float]:
        """Returns what `now_s` and `idle_per_gpu_s` will be then, if nothing changes."""
        now_s = max(min(at_s, self.until_s), self.now_s)
        if not self.waiting_gpus:
            return now_s, self.idle_per_gpu_s
        idle_gpus = min(max(self.built_gpus - self.held_gpus, 0), self.waiting_gpus)
        return now_s, self.idle_per_gpu_s + (now_s - self.now_s) * idle_gpus / self.waiting_gpus

    def readings_until(self, period: Period, at_s: float, accounts: Accounts) -> list[Reading]:
        """Returns what the period's history will be then, if the accounts stay as they are."""
        step_s, steps = PERIODS[period]
        last = int(at_s // step_s)
        first = max(int(self.now_s // step_s), last - steps) + 1
        new = [
            Reading(*self.reading_at(float(number * step_s)), accounts) for number in range(first, last + 1)
        ]
        return [*self.history.get(period, ()), *new][-steps:]

    def copy_accounts(self) -> Accounts:
        """Returns the tenants' accounts as they are now. Those that the last reading has too are shared."""
        last = readings[-1].accounts if (readings := self.history.get("hour")) else {}
        return {
            key: old if (old := last.get(key)) is not None and old == account else _copied(account)
            for key, account in self.tenants.items()
        }

    def accounts_of(self, job: Job, model: str, jobs: Mapping[str, Job]) -> list[TimeAccount]:
        """Returns the job's account, its tenant's, and those of its slice, array or service."""
        accounts: list[TimeAccount] = [job.gpu_time, self.tenants[job.tenant, model]]
        of = job.membership
        if of.slice or of.array or of.replica:
            wholes = (of.slice, of.array, jobs.get(of.replica.service) if of.replica else None)
            accounts += [whole.gpu_time for whole in wholes if whole is not None]
        return accounts

    def count_wait(self, job: Job, gpus: int, jobs: Mapping[str, Job]) -> None:
        """Notes that the job waits for this many more of the region's GPUs, or fewer."""
        job.gpu_time.asks_gpus += gpus
        self.waiting_gpus += gpus
        for account in self.accounts_of(job, _NO_MODEL, jobs):
            accrue(account, self.now_s, self.idle_per_gpu_s)
            account.waiting_gpus += gpus

    def save(self) -> SavedLedger:
        tenants = [(path, model, account) for (path, model), account in self.tenants.items()]
        gpus = (self.built_gpus, self.held_gpus, self.waiting_gpus)
        history = {period: list(_as_changes(readings)) for period, readings in self.history.items()}
        return SavedLedger(self.since_s, self.now_s, *gpus, self.idle_per_gpu_s, tenants, history)

    def restore(self, saved: SavedLedger) -> None:
        self.since_s, self.now_s, self.idle_per_gpu_s = saved.since_s, saved.now_s, saved.idle_per_gpu_s
        self.built_gpus, self.held_gpus = saved.built_gpus, saved.held_gpus
        self.waiting_gpus = saved.waiting_gpus
        self.history = {period: list(_from_changes(each)) for period, each in saved.history.items()}
        self.tenants.clear()
        self.tenants.update(((path, model), _copied(account)) for path, model, account in saved.tenants)


def _copied(account: TimeAccount) -> TimeAccount:
    return replace(account, redone=account.redone.copy(), overhead=account.overhead.copy())


def _as_changes(readings: Iterable[Reading]) -> Iterator[SavedReading]:
    before: Accounts = {}
    for at_s, idle_per_gpu_s, accounts in readings:
        changed = [(*key, account) for key, account in accounts.items() if account != before.get(key)]
        yield SavedReading(at_s, idle_per_gpu_s, changed)
        before = accounts


def _from_changes(readings: Iterable[SavedReading]) -> Iterator[Reading]:
    accounts: dict[tuple[str, str], TimeAccount] = {}
    for saved in readings:
        accounts = accounts | {(path, model): account for path, model, account in saved.changed}
        yield Reading(saved.at_s, saved.idle_per_gpu_s, accounts)


def accrue(account: TimeAccount, now_s: float, idle_per_gpu_s: float) -> None:
    """Brings an account up to date. Call it before changing any of its counts of GPUs."""
    seconds = now_s - account.as_of_s
    # A total is left alone unless it grows, so that the many that stay at 0 take no memory.
    if account.working_gpus:
        account.worked += account.working_gpus * seconds
    if account.serving_gpus:
        account.served += account.serving_gpus * seconds
    if account.unused_gpus > 0:  # a slice's jobs run on between two of its runs
        account.unused += account.unused_gpus * seconds
    if account.waiting_gpus:
        account.idle += account.waiting_gpus * (idle_per_gpu_s - account.idle_mark_s)
    account.as_of_s, account.idle_mark_s = now_s, idle_per_gpu_s
