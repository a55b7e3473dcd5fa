"""The report of `spanloom audit usage`: each tenant's GPU-hours, and what became of them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from spanloom_gateway.core.queries.gpu_time import gpu_time, gpu_time_report
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.exclusive import ExclusiveCharge, ExclusiveNodes
from spanloom_gateway.core.state.floors import OTHER_MODELS
from spanloom_gateway.core.state.gpu_time import Ledger
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.fold.replay import Replay, read_whole_log
from spanloom_schemas.api.gpu_time import GpuTimeReport
from spanloom_schemas.log.decisions import GangCommitted, GangReleased
from spanloom_schemas.log.observations import Observation

_MODEL_PREFIX = "gpus/"
_MILLI_GPU_SECONDS_PER_HOUR = 1000 * 3600

# A tenant and a model; then in thousandths its use, how much of that is inside, and what it keeps idle.
_Rate = tuple[str, str, int, float, int]


class Usage(Struct, frozen=True):
    """A tenant's GPU-hours of one model, split by the floor that was in force at each moment."""

    tenant: str
    model: str
    gpu_hours: float
    inside_floor: float
    above_floor: float
    exclusive_idle: float  # beside its exclusive work, and not part of `gpu_hours`
    # The next four divide `gpu_hours` by what became of them.
    kept: float
    redone: float
    overhead: float
    unused_in_slices: float
    unreported: float  # the part of `redone` that is only an upper bound


class UsageReport(Struct, frozen=True):
    rows: list[Usage]
    gpu_time: GpuTimeReport
    log_ends_s: float  # the time of the last decision
    counted_to_s: float
    is_open: bool  # whether runs go on at the log's end, so that the log says nothing of their later use


def usage(lines: Iterable[bytes], from_s: float, to_s: float | None, now_s: float) -> UsageReport:
    """Returns the usage between two times. With no `to_s`, the second is the log's last decision.

    A run counts from its commit to its release. If the log has none, it counts on, at most to `now_s`.
    """
    window_s = (from_s, math.inf if to_s is None else to_s)
    replay, meter, exclusive = Replay(read_whole_log(lines)), _Meter(*window_s), _ExclusiveRuns()
    state, capacity = replay.state, None
    state.ledger = Ledger(*window_s, keeps_history=False)
    for event in replay.applied():
        if not isinstance(event, Observation):
            meter.count_until(event.at_s)
        if state.tenancy.capacity is not capacity:  # floors change with the capacity
            capacity = state.tenancy.capacity
            meter.rates = {
                leaf.path: list(_rates(leaf, exclusive.idle(leaf.path))) for leaf in state.tenancy.leaves
            }
        elif isinstance(event, GangCommitted | GangReleased) and (job := state.jobs.get(event.attempt.job)):
            exclusive.follow(job)
            meter.rates[job.tenant] = list(_rates(state.accounts[job.tenant], exclusive.idle(job.tenant)))
    if to_s is not None:
        meter.count_until(now_s)
        state.ledger.advance(now_s)
    is_open = any(meter.rates.values()) and (to_s is None or to_s > state.now_s)
    rows = list(meter.rows(state.ledger))
    return UsageReport(rows, gpu_time_report(state), state.now_s, meter.counted_s, is_open)


class _ExclusiveRuns:
    """The GPUs that exclusive runs leave idle on their nodes. A tenant's charge has its claims' too."""

    def __init__(self) -> None:
        self._nodes: dict[str, ExclusiveNodes] = defaultdict(ExclusiveNodes)
        self._charges: dict[Job, ExclusiveCharge] = {}

    def follow(self, job: Job) -> None:
        """Call it when a run of the job begins or ends."""
        if before := self._charges.pop(job, None):
            self._nodes[job.tenant].count(before, -1)
        if job.runs and isinstance(charge := job.runs[-1].charge, ExclusiveCharge):
            self._charges[job] = charge
            self._nodes[job.tenant].count(charge, 1)

    def idle(self, tenant: str) -> Amounts:
        return self._nodes[tenant].idle


class _Meter:
    """Adds up use over time, within a window."""

    def __init__(self, from_s: float, to_s: float) -> None:
        self.rates: dict[str, list[_Rate]] = {}  # by tenant, since `counted_s`
        self.counted_s = from_s
        self._to_s = to_s
        self._used: dict[tuple[str, str], float] = defaultdict(float)
        self._inside: dict[tuple[str, str], float] = defaultdict(float)
        self._idle: dict[tuple[str, str], float] = defaultdict(float)

    def count_until(self, time_s: float) -> None:
        if (seconds := min(time_s, self._to_s) - self.counted_s) > 0:
            self.counted_s += seconds
            for tenant, model, amount, covered, idle in itertools.chain.from_iterable(self.rates.values()):
                self._used[tenant, model] += amount * seconds
                self._inside[tenant, model] += covered * seconds
                self._idle[tenant, model] += idle * seconds

    def rows(self, ledger: Ledger) -> Iterator[Usage]:
        for key, total in sorted(self._used.items()):
            inside, time = self._inside[key], gpu_time(ledger, [ledger.tenants[key]])
            billed = (_hours(total), _hours(inside), _hours(total - inside), _hours(self._idle[key]))
            fates = (time.kept, time.redone, time.overhead, time.unused_in_slices, time.unreported)
            yield Usage(*key, *billed, *fates)


def _rates(leaf: Account, idle: Amounts) -> Iterator[_Rate]:
    """Yields a tenant's use by model. Models without a floor share the rest of the `gpus` floor by use."""
    running = {
        key: amount for key, amount in leaf.history.running.total().items() if key.startswith(_MODEL_PREFIX)
    }
    shared = leaf.floor.get(OTHER_MODELS, leaf.floor.get("gpus", 0))
    sharing = sum(amount for key, amount in running.items() if key not in leaf.floor)
    for key, amount in running.items():
        floor = leaf.floor[key] if key in leaf.floor else shared * amount / sharing
        yield leaf.path, key.removeprefix(_MODEL_PREFIX), amount, min(amount, floor), idle.get(key, 0)
    for key, amount in idle.items():  # on the nodes of exclusive work that has no GPUs
        if key.startswith(_MODEL_PREFIX) and key not in running:
            yield leaf.path, key.removeprefix(_MODEL_PREFIX), 0, 0, amount


def _hours(milli_gpu_seconds: float) -> float:
    return round(milli_gpu_seconds / _MILLI_GPU_SECONDS_PER_HOUR, 6)
