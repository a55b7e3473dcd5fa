"""Turns job events into metrics, trace spans and debug lines.

Only the leader reports, so that replay counts nothing and the gateways' metrics can be summed.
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
from spanloom_schemas.log.decisions import (
    GangAborted,
    GangCommitted,
    GangReleased,
    JobChanged,
    JobFailed,
    subject_of,
)
from spanloom_schemas.wire.tracing import NO_TRACER, extract_context

_NS_PER_S = 10**9
_COUNTED = (GangCommitted, GangReleased, GangAborted)
# The fields of an event that go into its span. The rest can be large or private.
_SPAN_FIELDS = ("actor", "cluster", "ended_by", "outcome", "preempted_by")

_logger = logging.getLogger(__name__)


class JobTelemetry:
    def __init__(self, fold: Fold, writer: Writer, metrics: Metrics, tracer: trace.Tracer) -> None:
        self._fold = fold
        self._writer = writer
        self._metrics = metrics
        self._spans = None if tracer is NO_TRACER else _JobSpans(fold, tracer)

    def observe(self, events: Sequence[Event]) -> None:
        """Reports on one entry's events, after they are all applied."""
        leads = self._writer.leads
        is_traced = leads and (self._spans or _logger.isEnabledFor(logging.DEBUG))
        try:
            for event in events:
                if isinstance(event, _COUNTED):
                    if leads:
                        self._count(event)
                elif isinstance(event, JobChanged) and event.suspended is False:
                    self._metrics.waits.record_resume(event.job, event.at_s)
                if is_traced and (job := _job_of(self._fold.state, event)):
                    self._trace_and_log(job, event)
        except Exception:  # telemetry must never stop the reader of the log
            _logger.exception("could not report on record %d", self._fold.sequence)

    def _count(self, event: GangCommitted | GangReleased | GangAborted) -> None:
        job = self._fold.state.jobs.get(event.attempt.job)
        if isinstance(event, GangAborted):
            self._metrics.aborted_starts.inc()
        elif job and (run := next((run for run in reversed(job.runs) if run.attempt == event.attempt), None)):
            if isinstance(event, GangReleased):
                self._metrics.count_end(run, event.ended_by)
            elif (since_s := self._metrics.waits.record_start(job)) is not None and self._spans:
                self._spans.add_wait(job, since_s, event.at_s)

    def _trace_and_log(self, job: Job, event: Event) -> None:
        span = self._spans.add_event(job, event) if self._spans else trace.INVALID_SPAN
        if _logger.isEnabledFor(logging.DEBUG):
            fields = {"event": _kind_of(event), "job": job.id, "sequence": self._fold.sequence}
            with trace.use_span(span):
                _logger.debug("job %s: %s", job.id, _kind_of(event), extra=fields | {"tenant": job.tenant})


class _JobSpans:
    """Emits a job's spans. Their parent is stored in the log, so a trace survives a change of leader."""

    def __init__(self, fold: Fold, tracer: trace.Tracer) -> None:
        self._fold = fold
        self._tracer = tracer

    def add_event(self, job: Job, event: Event) -> trace.Span:
        """Emits a span from a decision's time until now. An observation has no time, so it is a point."""
        if not (parent := self._fold.traces.get(job.id)):
            return trace.INVALID_SPAN
        if from_edge := getattr(event, "traceparent", ""):
            parent = {"traceparent": from_edge}
        attributes = _event_attributes(job, event) | {"spanloom.sequence": self._fold.sequence}
        start_ns = min(int(getattr(event, "at_s", time.time()) * _NS_PER_S), time.time_ns())
        span = self._tracer.start_span(
            _kind_of(event), extract_context(parent), attributes=attributes, start_time=start_ns
        )
        if isinstance(event, JobFailed):
            span.set_status(trace.StatusCode.ERROR, event.reason.code)
        span.end()
        return span

    def add_wait(self, job: Job, since_s: float, until_s: float) -> None:
        if parent := self._fold.traces.get(job.id):
            context, start_ns = extract_context(parent), int(since_s * _NS_PER_S)
            span = self._tracer.start_span(
                "wait", context, attributes=_job_attributes(job), start_time=start_ns
            )
            span.end(int(until_s * _NS_PER_S))


def _job_of(state: RegionState, event: Event) -> Job | None:
    return state.jobs.get(subject_of(event) or "")


def _kind_of(event: Event) -> str:
    """Returns the event's tag without its version."""
    return str(event.__struct_config__.tag).rpartition(".")[0]


def _job_attributes(job: Job) -> dict[str, str | int]:
    return {"spanloom.job": job.id, "spanloom.job_name": job.spec.name, "spanloom.tenant": job.tenant}


def _event_attributes(job: Job, event: Event) -> dict[str, str | int]:
    attributes = _job_attributes(job)
    for name in _SPAN_FIELDS:
        if value := getattr(event, name, None):
            attributes[f"spanloom.{name}"] = value
    if attempt := getattr(event, "attempt", None):
        attributes["spanloom.attempt"] = attempt.number
    if reason := getattr(event, "reason", None):
        attributes["spanloom.reason"] = reason.code
    return attributes
