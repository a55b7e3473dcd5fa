"""The gateway's Prometheus registry: its counters, histograms and collectors."""

import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.search import Choice, Miss, find_placement
from spanloom_gateway.core.state.job import Job, Run
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.telemetry.gauges import region_gauges
from spanloom_schemas.log.gang import EndedBy
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.region import CLASSES

_SEARCH_BUCKETS_S = (0.00001, 0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.1)
_APPEND_BUCKETS_S = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_WAIT_BUCKETS_S = (0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 24 * 3600, 72 * 3600)
_TROUBLES = ("cannot_decide", "cannot_write", "log_full", "no_leader")
# After these a job's next placement is already booked, so it never joins the queue.
_ENDS_WITHOUT_WAIT = ("resized", "migrated")


class Metrics:
    def __init__(self, fold: Fold) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_StateCollector(fold))
        ProcessCollector(registry=self.registry)
        self.append_seconds = Histogram(
            "spanloom_append_seconds",
            "From writing a record of decisions to having applied it.",
            buckets=_APPEND_BUCKETS_S,
            registry=self.registry,
        )
        self.decide_errors = Counter(
            "spanloom_decide_errors", "Commands and rounds that hit a fault.", registry=self.registry
        )
        self.job_faults = Counter(
            "spanloom_job_faults", "Jobs that were failed for a fault in Spanloom.", registry=self.registry
        )
        self.leads = Gauge("spanloom_gateway_leads", "1 if this gateway decides.", registry=self.registry)
        searches = Histogram(
            "spanloom_search_seconds",
            "One search for a placement.",
            ["outcome"],
            buckets=_SEARCH_BUCKETS_S,
            registry=self.registry,
        )
        self._found, self._missed = searches.labels("found"), searches.labels("missed")
        self.waits = QueueWaits(fold, self.registry)
        self.aborted_starts = Counter(
            "spanloom_aborted_starts", "Jobs placed, but given up before starting.", registry=self.registry
        )
        self._runs_ended = Counter(
            "spanloom_runs_ended", "Runs that have ended, by cause.", ["ended_by"], registry=self.registry
        )
        self._gpus_released = Counter(
            "spanloom_released_gpus",
            "The GPUs of runs that have ended.",
            ["ended_by"],
            registry=self.registry,
        )
        for cause in get_args(EndedBy):  # a series that first appears at 1 shows no increase
            self._runs_ended.labels(cause)
            self._gpus_released.labels(cause)

    def count_end(self, run: Run, ended_by: EndedBy) -> None:
        devices = run.placement.devices
        gpus = sum(len(devices[at].gpus) for part in run.placement.parts for at in part.devices)
        self._runs_ended.labels(ended_by).inc()
        self._gpus_released.labels(ended_by).inc(gpus)

    def timed_search(self, federation: Federation, demand: Demand) -> Choice | Miss:
        started_s = time.perf_counter()
        result = find_placement(federation, demand)
        (self._missed if isinstance(result, Miss) else self._found).observe(time.perf_counter() - started_s)
        return result


class _StateCollector(Collector):
    def __init__(self, fold: Fold) -> None:
        self._fold = fold

    def collect(self) -> Iterator[Metric]:
        fold = self._fold
        yield GaugeMetricFamily("spanloom_log_sequence", "The last sequence applied.", fold.sequence)
        yield GaugeMetricFamily("spanloom_log_epoch", "Rises each time a gateway takes over.", fold.epoch)
        yield CounterMetricFamily(
            "spanloom_observations_set_aside", "Malformed messages in the log.", len(fold.set_aside)
        )
        yield CounterMetricFamily(
            "spanloom_observations_repeated", "Edges' messages that were repeated.", len(fold.repeated)
        )
        if fold.state.config.name:
            yield from region_gauges(fold.state)


class HealthCollector(Collector):
    """Shows what keeps the region from deciding, and how near its log is to filling the store."""

    def __init__(self, log: Log, trouble: Callable[[], Reason | None]) -> None:
        self._log = log
        self._trouble = trouble

    def collect(self) -> Iterator[Metric]:
        log, trouble = self._log, self._trouble()
        troubles = GaugeMetricFamily(
            "spanloom_trouble", "1 for why the region is not ready.", labels=["cause"]
        )
        for code in _TROUBLES:
            troubles.add_metric([code], trouble is not None and trouble.code == code)
        yield troubles
        lag, use = max(log.fold.sequence - log.archived, 0) if log.archive else None, log.reserve.use
        for name, help_text, value in (  # a value of None gives no series
            ("spanloom_archive_lag_records", "Records read, but not yet archived.", lag),
            (
                "spanloom_store_used_bytes",
                "What NATS stores, over all replicas.",
                use.used_bytes if use else None,
            ),
            (
                "spanloom_store_limit_bytes",
                "What NATS may store, if it has a limit.",
                use.limit_bytes if use else None,
            ),
        ):
            yield GaugeMetricFamily(name, help_text, value)


class QueueWaits(Collector):
    """Measures how long jobs waited for their GPUs, and how long queued jobs have waited so far."""

    def __init__(self, fold: Fold, registry: CollectorRegistry) -> None:
        self._fold = fold
        self._resumed_s: dict[str, float] = {}  # by job, since time spent suspended is no wait
        waits = Histogram(
            "spanloom_wait_seconds",
            "From joining the queue to the start of a run.",
            ["class"],
            buckets=_WAIT_BUCKETS_S,
            registry=registry,
        )
        self._by_class = [waits.labels(name) for name in CLASSES]
        registry.register(self)

    def record_resume(self, job_id: str, at_s: float) -> None:
        jobs = self._fold.state.jobs
        if len(self._resumed_s) > 2 * len(jobs):
            self._resumed_s = {job: at_s for job, at_s in self._resumed_s.items() if job in jobs}
        self._resumed_s[job_id] = at_s

    def record_start(self, job: Job) -> float | None:
        """Records the wait before the job's newest run, and returns when it began, or None if none."""
        before = job.runs[-2] if len(job.runs) > 1 else None
        if before and (
            before.ended_by in _ENDS_WITHOUT_WAIT or before.end_s is None
        ):  # a slice's runs overlap
            return None
        start_s = job.runs[-1].start_s
        since_s = min(self._queued_since_s(job, before), start_s)
        self._by_class[job.class_rank].observe(start_s - since_s)
        return since_s

    def collect(self) -> Iterator[Metric]:
        now_s = time.time()
        gpus, earliest_s = [0] * len(CLASSES), [now_s] * len(CLASSES)
        for line in chain.from_iterable(self._fold.state.queue.by_leaf.values()):
            rank = line.class_rank
            gpus[rank] += line.jobs[0].spec.gpus * len(line.jobs)
            for job in line.jobs:
                if job.submission.at_s >= earliest_s[rank]:
                    break  # the rest are younger still
                earliest_s[rank] = min(
                    earliest_s[rank], self._queued_since_s(job, job.runs[-1] if job.runs else None)
                )
        wanted = GaugeMetricFamily(
            "spanloom_waiting_gpus", "GPUs that waiting jobs ask for.", labels=["class"]
        )
        longest = GaugeMetricFamily(
            "spanloom_longest_wait_seconds", "The longest wait now.", labels=["class"]
        )
        for rank, name in enumerate(CLASSES):
            wanted.add_metric([name], gpus[rank])
            longest.add_metric([name], now_s - earliest_s[rank])
        yield from (wanted, longest)

    def _queued_since_s(self, job: Job, last_run: Run | None) -> float:
        queued_s = (last_run and last_run.end_s) or job.submission.at_s
        freed_s = job.dependencies.met_s if job.dependencies else 0
        return max(queued_s, freed_s, self._resumed_s.get(job.id, 0))
