"""Slices: standing sets of GPUs, each with a queue of its own."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import chain

from msgspec.structs import replace

from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Attempt, Job, Kind, Phase, Run, earliest
from spanloom_gateway.core.state.journal import Journal
from spanloom_gateway.core.state.queue import Queue
from spanloom_gateway.core.state.slice_pool import GpuMasks, SlicePool, gpu_masks, lies_within
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.topology.node import NO_HOST_RESOURCES
from spanloom_schemas.spec.job import JobSpec

YIELDED = "slice_yielded"  # the reason of a run that was stopped to end a deadlock


class Slice(Kind):
    """The kind of a job that is a slice. It runs no program, and hosts other jobs on its GPUs."""

    name = "slice"
    gets_grace = False

    def __init__(self, job: Job, region: Federation) -> None:
        self.job = job
        self.pool = SlicePool(region)
        self.queue = Queue()
        self.members: dict[Job, None] = {}
        self.attempts: dict[Attempt, None] = {}  # of its jobs, while they hold GPUs
        # The slice's own attempt that those run on. It frees no GPU that one of them uses.
        self.backing: Attempt | None = None
        self.idle_since_s: float = 0

    @property
    def can_queue(self) -> bool:
        return self.backing is None and not self.stands_aside

    @property
    def has_yielded(self) -> bool:
        reason = self.job.runs[-1].reason if self.job.runs else None
        return reason is not None and reason.code == YIELDED

    @property
    def stands_aside(self) -> bool:
        """Whether it has yielded its GPUs, and still has only jobs that could not use them."""
        return self.has_yielded and bool(self.members) and not self.queue

    @property
    def is_open(self) -> bool:
        """Whether jobs may start in it."""
        backing = self.backing
        return (
            backing is not None
            and backing.phase is Phase.COMMITTED
            and backing.is_active
            and backing.fault is None
            and not self.job.suspended
        )

    @property
    def busy_gpus(self) -> int:
        return self.pool.live.booked_gpus.total()

    def due_s(self, step_s: float | None) -> float | None:
        expiry = self.expiry()
        return earliest(earliest(step_s, self.back_off_end_s()), expiry[0] if expiry else None)

    def started_s(self, run: Run) -> float:
        """Looks back past resizes, or a tenant could renew its `min_run_s` at no cost."""
        runs = self.job.runs
        first = len(runs) - 1
        while first and runs[first - 1].ended_by == "resized":
            first -= 1
        return runs[first].start_s

    def hosted_by(self, attempt: Attempt) -> Collection[Attempt]:
        return self.attempts if self.backing is attempt else ()

    def shrinks_in_place(self, claim: Attempt) -> bool:
        return self.backing is not None and self.had_all_of(claim)

    def had_all_of(self, attempt: Attempt) -> bool:
        """Whether the attempt adds no GPU to those of the slice's last run."""
        runs = self.job.runs
        return bool(runs) and lies_within(attempt.placement, gpu_masks(runs[-1].placement))

    def has_expired(self, now_s: float) -> bool:
        return (expiry := self.expiry()) is not None and expiry[0] <= now_s

    def back_off_end_s(self) -> float | None:
        """Returns when the pause after an aborted resize ends. The slice keeps its old size meanwhile."""
        back_off = self.job.retries.back_off
        return back_off.until_s if back_off and self.is_open else None

    def expiry(self) -> tuple[float, str] | None:
        """Returns when the slice ends by itself, and the key of its spec that says so."""
        job, spec = self.job, self.job.spec
        if not job.runs or job.outcome is not None:
            return None
        ends = []
        if spec.lifetime_s is not None:
            ends.append((job.runs[0].start_s + spec.lifetime_s, "lifetime_s"))
        if spec.idle_timeout_s is not None and not self.members:
            ends.append((max(job.runs[0].start_s, self.idle_since_s) + spec.idle_timeout_s, "idle_timeout_s"))
        return min(ends, default=None)

    def clusters_in_use(self) -> set[str]:
        """Returns the clusters that run its jobs, or have yet to let go of its last attempt."""
        clusters = {cluster for attempt in self.attempts for cluster in attempt.footprint.nodes}
        if self.backing is not None and self.backing.is_leaving:
            clusters |= self.backing.footprint.nodes.keys()
        return clusters

    def hosted_footprint(self, whole: Footprint) -> Footprint:
        masks: GpuMasks = defaultdict(int)
        for attempt in self.attempts:
            for cluster, allocation in attempt.footprint.nodes.items():
                for node, gpus in allocation:
                    masks[cluster, node.name] |= gpus
        parts = {}
        for cluster, allocation in whole.nodes.items():
            nodes = [node for node in dict.fromkeys(allocation.nodes) if (cluster, node.name) in masks]
            used = [masks[cluster, node.name] for node in nodes]
            count = sum(map(int.bit_count, used))
            parts[cluster] = replace(
                allocation, nodes=nodes, gpus=used, host=NO_HOST_RESOURCES, gpu_count=count
            )
        return replace(whole, nodes=parts)


class Slices:
    """The slices that have not ended, and those whose jobs have yet to."""

    def __init__(self) -> None:
        self.by_tenant: dict[str, dict[Slice, None]] = {}  # oldest first
        self.resizing: dict[Slice, None] = {}  # running at another size than they ask for
        self.emptying: dict[Slice, None] = {}  # ended, with jobs still to be cancelled
        self.changes = Journal[tuple[str, bool]]()  # ids, with whether any job then waited in it

    def all(self) -> list[Slice]:
        """Returns them oldest first, which is the same order after a restart."""
        return sorted(chain.from_iterable(self.by_tenant.values()), key=lambda slice_: slice_.job.number)

    def with_queues(self) -> list[tuple[str, bool]]:
        return [(slice_.job.id, bool(slice_.queue)) for slice_ in self.all()]

    def named(self, tenant: str, name: str) -> Slice | None:
        """Returns the tenant's slice with this name or id."""
        slices = self.by_tenant.get(tenant, ())
        return next((slice_ for slice_ in slices if name in (slice_.job.spec.name, slice_.job.id)), None)

    def reindex(self, job: Job, accounts: Mapping[str, Account]) -> None:
        """Takes note of a change to a slice or to a job in one, and ignores other jobs."""
        if slice_ := as_slice(job):
            self._reindex_slice(slice_)
        elif slice_ := slice_of(job):
            slice_.queue.remove(job)
            if job.is_waiting and slice_.job.outcome is None:
                slice_.queue.add(job, accounts[job.tenant])
        else:
            return
        if slice_.job.outcome and slice_.members:
            self.emptying[slice_] = None
        elif self.emptying:
            self.emptying.pop(slice_, None)
        self.changes.add((slice_.job.id, bool(slice_.queue)))

    def _reindex_slice(self, slice_: Slice) -> None:
        job, attempt = slice_.job, slice_.job.attempt
        if job.outcome is None:
            self.by_tenant.setdefault(job.tenant, {})[slice_] = None
        else:
            self.by_tenant.get(job.tenant, {}).pop(slice_, None)
        if attempt is not None and attempt.is_active and attempt.gpus != job.spec.gpus:
            self.resizing[slice_] = None
        else:
            self.resizing.pop(slice_, None)


def as_slice(job: Job) -> Slice | None:
    return job.kind if isinstance(job.kind, Slice) else None


def slice_of(job: Job) -> Slice | None:
    """Returns the slice that the job runs in."""
    host = job.membership.slice
    return as_slice(host) if host else None


def as_gang(spec: JobSpec) -> JobSpec:
    """Returns the spec as it is placed. A slice has one-GPU workers, so it can take any part of a node."""
    return replace(spec, gpus_per_worker=1) if spec.kind == "slice" and not spec.gpus_per_worker else spec


def resized_spec(job: Job, gpus: int) -> JobSpec:
    """Returns a slice's spec at a new size. `min_gpus` is as first given, unless that is more."""
    min_gpus = job.submission.spec.min_gpus
    return replace(job.spec, gpus=gpus, min_gpus=min_gpus and min(min_gpus, gpus))
