"""The ledger of GPU time. Each account holds rates, so neither an event nor a query visits other jobs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from math import inf

from spanloom_gateway.core.state.job import Job
from spanloom_schemas.log.gpu_time import SavedLedger, TimeAccount

_NO_MODEL = ""  # a wait is for no model in particular


def _measured_restart_s(job: Job) -> float:
    return job.saving.restart_s or 0


class Ledger:
    def __init__(self, from_s: float = 0, until_s: float = inf) -> None:
        """It counts only the time between these two."""
        self.since_s = self.now_s = from_s
        self.until_s = until_s
        self.built_gpus = self.held_gpus = self.waiting_gpus = 0
        # Idle GPUs are shared among the jobs that wait. This is the share of one GPU that has always waited.
        self.idle_per_gpu_s: float = 0
        self.tenants: dict[tuple[str, str], TimeAccount] = defaultdict(TimeAccount)  # by path and model
        self.restart_s: Callable[[Job], float] = _measured_restart_s  # a simulation knows better

    def advance(self, at_s: float) -> None:
        """Moves the clock on. It never goes back, though a new leader's may."""
        if at_s > self.now_s:
            self.now_s, self.idle_per_gpu_s = self.reading_at(at_s)

    def reading_at(self, at_s: float) -> tuple[float, float]:
        """Returns what `now_s` and `idle_per_gpu_s` will be then, if nothing changes."""
        now_s = max(min(at_s, self.until_s), self.now_s)
        if not self.waiting_gpus:
            return now_s, self.idle_per_gpu_s
        idle_gpus = min(max(self.built_gpus - self.held_gpus, 0), self.waiting_gpus)
        return now_s, self.idle_per_gpu_s + (now_s - self.now_s) * idle_gpus / self.waiting_gpus

    def accounts_of(self, job: Job, model: str, jobs: Mapping[str, Job]) -> list[TimeAccount]:
        """Returns the job's account, its tenant's, and those of its slice, array or service."""
        accounts: list[TimeAccount] = [job.gpu_time, self.tenants[job.tenant, model]]
        of = job.membership
        if of.slice or of.array or of.replica:
            wholes = (of.slice, of.array, jobs.get(of.replica.service) if of.replica else None)
            accounts += [whole.gpu_time for whole in wholes if whole is not None]
        return accounts

    def count_wait(self, job: Job, is_queued: bool, jobs: Mapping[str, Job]) -> None:
        """Notes whether the job waits for the region's GPUs, which it does until a run is committed."""
        attempt, own = job.attempt, job.gpu_time
        waits = is_queued or (attempt is not None and attempt.run is None)
        if change := (job.spec.gpus if waits and job.is_charged else 0) - own.asks_gpus:
            own.asks_gpus += change
            self.waiting_gpus += change
            for account in self.accounts_of(job, _NO_MODEL, jobs):
                accrue(account, self.now_s, self.idle_per_gpu_s)
                account.waiting_gpus += change

    def save(self) -> SavedLedger:
        tenants = [(path, model, account) for (path, model), account in self.tenants.items()]
        gpus = (self.built_gpus, self.held_gpus, self.waiting_gpus)
        return SavedLedger(self.since_s, self.now_s, *gpus, self.idle_per_gpu_s, tenants)

    def restore(self, saved: SavedLedger) -> None:
        self.since_s, self.now_s, self.idle_per_gpu_s = saved.since_s, saved.now_s, saved.idle_per_gpu_s
        self.built_gpus, self.held_gpus = saved.built_gpus, saved.held_gpus
        self.waiting_gpus = saved.waiting_gpus
        self.tenants.clear()
        self.tenants.update(((path, model), deepcopy(account)) for path, model, account in saved.tenants)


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
