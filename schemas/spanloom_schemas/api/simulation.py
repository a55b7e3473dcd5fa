"""The result of a simulation."""

from msgspec import UNSET, Struct, UnsetType

from spanloom_schemas.api.gpu_time import GpuHours, GpuTimeReport
from spanloom_schemas.api.jobs import JobRecord


class Timing(Struct, frozen=True):
    count: int
    p50: float
    p99: float


class SimulatedHours(GpuHours, frozen=True):
    slowed: float | UnsetType = UNSET  # as in `GpuTime`


class Summary(Struct, frozen=True):
    jobs: dict[str, int]  # counts, by state
    gpu_use: float  # the fraction of all GPUs in use, until the last thing happened
    gpu_hours: SimulatedHours
    gpu_time: GpuTimeReport  # the same in detail, and by tenant
    wait_s: Timing  # from submission to the first run
    placement_us: Timing
    spanning_us: Timing
    failed_search_us: Timing
    speed: float | UnsetType = UNSET  # the mean of the runs that have one, weighted by GPU time


class SimulationResult(Struct, frozen=True):
    jobs: list[JobRecord]
    summary: Summary
