"""Turns what happens to jobs into metrics, spans and log lines.

Only the leader does, so that a replay counts nothing and the gateways' figures can be summed.
"""

import logging
import time
from collections.abc import Sequence

from opentelemetry import trace

from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.fold.fold import Event, Fold
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.telemetry.metrics import Metrics
from spanloom_schemas.log.decisions import GangAborted, GangCommitted, GangReleased, JobChanged, JobFailed
from spanloom_schemas.wire.tracing import NO_TRACER, extract_context

_logger = logging.getLogger(__name__)


class JobTelemetry:
    def __init__(self, fold: Fold, writer: Writer, metrics: Metrics, tracer: trace.Tracer) -> None:
        self._fold = fold
        self._writer = writer
        self._metrics = metrics
        self._spans = None if tracer is NO_TRACER else JobSpans(fold, tracer)

    def see(self, events: Sequence[Event]) -> None:
        """Takes one entry's events, once they are all applied."""
        leads, is_verbose = self._writer.leads, _logger.isEnabledFor(logging.DEBUG)
        try:
            for event in events:
                if isinstance(event, JobChanged) and event.suspended is False:
                    self._metrics.waits.resumed(event.job, event.at_s)
                if leads and isinstance(event, GangCommitted | GangReleased | GangAborted):
                    self._count(event)
                if leads and (self._spans or is_verbose) and (job := job_of(self._fold.state, event)):
                    self._tell(job, event)
        except Exception:  # telemetry must never stop the reader of the log
            _logger.exception("could not report on record %d", self._fold.sequence)

    def _count(self, event: GangCommitted | GangReleased | GangAborted) -> None:
        job = self._fold.state.jobs.get(event.attempt.job)
        if isinstance(event, GangAborted):
            self._metrics.aborted_starts.inc()
        elif job and (run := next((run for run in reversed(job.runs) if run.attempt == event.attempt), None)):
            if isinstance(event, GangReleased):
                self._metrics.count_end(run, event.ended_by)
            elif (since_s := self._metrics.waits.started(job)) is not None and self._spans:
                self._spans.add_wait(job, since_s, event.at_s)

    def _tell(self, job: Job, event: Event) -> None:
        span = self._spans.add_event(job, event) if self._spans else trace.INVALID_SPAN
        if _logger.isEnabledFor(logging.DEBUG):
            fields = {"event": kind_of(event), "job": job.id, "sequence": self._fold.sequence}
            with trace.use_span(span):
                _logger.debug("job %s: %s", job.id, kind_of(event), extra=fields | {"tenant": job.tenant})


_NS_PER_S = 10**9
# What a span may say of an event. The rest can be large or private.
_SHOWN_FIELDS = ("actor", "cluster", "ended_by", "outcome", "preempted_by")


class JobSpans:
    def __init__(self, fold: Fold, tracer: trace.Tracer) -> None:
        self._fold = fold
        self._tracer = tracer

    def add_event(self, job: Job, event: Event) -> trace.Span:
        """A decision's span covers its way through the log. An edge's report has no time: it is a point."""
        if not (parent := self._fold.traces.get(job.id)):
            return trace.INVALID_SPAN
        if from_edge := getattr(event, "traceparent", ""):
            parent = {"traceparent": from_edge}
        attributes = _describe(job, event) | {"spanloom.sequence": self._fold.sequence}
        start_ns = min(int(getattr(event, "at_s", time.time()) * _NS_PER_S), time.time_ns())
        span = self._tracer.start_span(
            kind_of(event), extract_context(parent), attributes=attributes, start_time=start_ns
        )
        if isinstance(event, JobFailed):
            span.set_status(trace.StatusCode.ERROR, event.reason.code)
        span.end()
        return span

    def add_wait(self, job: Job, since_s: float, until_s: float) -> None:
        if parent := self._fold.traces.get(job.id):
            span = self._tracer.start_span(
                "wait",
                extract_context(parent),
                attributes=_identify(job),
                start_time=int(since_s * _NS_PER_S),
            )
            span.end(int(until_s * _NS_PER_S))


def job_of(state: RegionState, event: Event) -> Job | None:
    attempt = getattr(event, "attempt", None)
    return state.jobs.get(attempt.job if attempt else getattr(event, "job", ""))


def kind_of(event: Event) -> str:
    """Its tag, without the version."""
    return str(event.__struct_config__.tag).rpartition(".")[0]


def _identify(job: Job) -> dict[str, str | int]:
    return {"spanloom.job": job.id, "spanloom.job_name": job.spec.name, "spanloom.tenant": job.tenant}


def _describe(job: Job, event: Event) -> dict[str, str | int]:
    attributes = _identify(job)
    for name in _SHOWN_FIELDS:
        if value := getattr(event, name, None):
            attributes[f"spanloom.{name}"] = value
    if attempt := getattr(event, "attempt", None):
        attributes["spanloom.attempt"] = attempt.number
    if reason := getattr(event, "reason", None):
        attributes["spanloom.reason"] = reason.code
    return attributes
