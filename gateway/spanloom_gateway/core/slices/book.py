"""What the region knows of its slices, beyond what it knows of every job."""

from msgspec import Struct, field
from msgspec.structs import replace

from spanloom_gateway.core.fairness.queue import Queue
from spanloom_gateway.core.job import Attempt, Job, Phase
from spanloom_gateway.core.slices.pool import Pool, lies_within, seats_of
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.topology.node import NO_HOST_RESOURCES
from spanloom_schemas.spec.job import JobSpec


def as_gang(spec: JobSpec) -> JobSpec:
    """A slice is placed as a gang of one-GPU workers, so that it can take any part of a node."""
    return replace(spec, gpus_per_worker=1) if spec.kind == "slice" and not spec.gpus_per_worker else spec


def resized_spec(job: Job, gpus: int) -> JobSpec:
    """Its `min_gpus` is the one that it was created with, unless that is more than the new size."""
    min_gpus = job.submission.spec.min_gpus
    return replace(job.spec, gpus=gpus, min_gpus=min_gpus and min(min_gpus, gpus))


class Slice(Struct, eq=False):
    job: Job
    pool: Pool
    members: dict[Job, None] = field(default_factory=dict)  # the jobs in it that have not ended
    queue: Queue = field(default_factory=Queue)
    attempts: dict[Attempt, None] = field(default_factory=dict)  # of its jobs, while they hold GPUs
    # The slice's own attempt whose booking those stand on. It frees nothing from under them.
    ground: Attempt | None = None
    idle_since_s: float = 0

    @property
    def is_open(self) -> bool:
        """Whether jobs may start in it."""
        ground = self.ground
        return (
            ground is not None
            and ground.phase is Phase.COMMITTED
            and ground.is_kept
            and ground.fault is None
            and not self.job.suspended
        )

    @property
    def busy_gpus(self) -> int:
        return self.pool.live.booked_gpus.total()

    @property
    def began_s(self) -> float:
        """When it last started, resizes aside, or a tenant could renew its `min_run_s` at no cost."""
        runs = self.job.runs
        first = len(runs) - 1
        while first and runs[first - 1].ended_by == "resized":
            first -= 1
        return runs[first].start_s

    @property
    def is_pausing(self) -> bool:
        """Whether it must not grow yet. After a refusal that named only nodes, it may try others at once."""
        back_off = self.job.back_off
        return back_off is not None and bool(back_off.clusters or not back_off.nodes)

    def pause_end_s(self) -> float | None:
        """A slice runs on at its old size through the pause that follows an aborted change."""
        return self.job.back_off.until_s if self.job.back_off and self.is_open else None

    def clusters_in_use(self) -> set[str]:
        """Those that have its jobs, or have yet to let go of its last attempt."""
        clusters = {cluster for each in self.attempts for cluster in each.footprint.nodes}
        if self.ground is not None and self.ground.is_leaving:
            clusters |= self.ground.footprint.nodes.keys()
        return clusters

    def had_all_of(self, attempt: Attempt) -> bool:
        """Whether the attempt adds nothing to its last run."""
        runs = self.job.runs
        return bool(runs) and lies_within(attempt.placement, seats_of(runs[-1].placement))

    def under_jobs(self, whole: Footprint) -> Footprint:
        """The part of its ground's footprint that its jobs use."""
        seats: dict[str, dict[str, int]] = {}
        for cluster, holds in (part for each in self.attempts for part in each.footprint.nodes.items()):
            masks = seats.setdefault(cluster, {})
            for node, gpus in holds:
                masks[node.name] = masks.get(node.name, 0) | gpus
        parts = {}
        for cluster, holds in whole.nodes.items():
            masks = seats.get(cluster, {})
            nodes = [node for node in dict.fromkeys(holds.nodes) if node.name in masks]
            used = [masks[node.name] for node in nodes]
            count = sum(map(int.bit_count, used))
            parts[cluster] = replace(holds, nodes=nodes, gpus=used, host=NO_HOST_RESOURCES, gpu_count=count)
        return replace(whole, nodes=parts)

    def expiry(self) -> tuple[float, str] | None:
        """When it ends by itself, and which key of its spec says so."""
        job, spec = self.job, self.job.spec
        if not job.runs or job.outcome is not None:
            return None
        ends = []
        if spec.lifetime_s is not None:
            ends.append((job.runs[0].start_s + spec.lifetime_s, "lifetime_s"))
        if spec.idle_timeout_s is not None and not self.members:
            ends.append((max(job.runs[0].start_s, self.idle_since_s) + spec.idle_timeout_s, "idle_timeout_s"))
        return min(ends, default=None)


class Slices:
    def __init__(self) -> None:
        self.by_tenant: dict[str, dict[Slice, None]] = {}  # those that have not ended, oldest first
        self.misfits: dict[Slice, None] = {}  # running at another size than they ask for
        # Notes that rounds keep, and the log does not.
        self.stirred: dict[Slice, None] = {}  # where a waiting job may now start
        self.health_changes = 0
        self.easings = -1  # when no slice could grow

    def all(self) -> list[Slice]:
        return [each for own in self.by_tenant.values() for each in own]

    def named(self, tenant: str, name: str) -> Slice | None:
        own = self.by_tenant.get(tenant, ())
        return next((each for each in own if name in (each.job.spec.name, each.job.id)), None)

    def file(self, own: Slice) -> None:
        job, attempt = own.job, own.job.attempt
        if job.outcome is None:
            self.by_tenant.setdefault(job.tenant, {})[own] = None
        else:
            self.by_tenant.get(job.tenant, {}).pop(own, None)
        if attempt is not None and attempt.is_kept and attempt.gpus != job.spec.gpus:
            self.misfits[own] = None
        else:
            self.misfits.pop(own, None)
        self.stir(own)

    def stir(self, own: Slice) -> None:
        if own.queue.line_of:
            self.stirred[own] = None
        else:
            self.stirred.pop(own, None)
