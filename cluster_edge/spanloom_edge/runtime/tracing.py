"""Adds the edge's work to each job's trace, with a span for each phase of a part."""

import contextlib
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace
from opentelemetry import trace

from spanloom_edge.core.instructions import Adopt, Hold, Instruction, RequestCheckpoint, Start, Stop
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import Observation, PartEnded, PartHeld, PartRefused, PartStarted
from spanloom_schemas.wire.assignments import Part
from spanloom_schemas.wire.tracing import NO_TRACER, extract_context, inject_context, open_tracer

_PHASES = {Hold: "hold", Start: "start", Adopt: "adopt", RequestCheckpoint: "checkpoint", Stop: "stop"}

_Report = PartHeld | PartRefused | PartStarted | PartEnded


class _Phase(Struct, frozen=True):
    part: Part
    span: trace.Span


class PartSpans:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._tracer: trace.Tracer = NO_TRACER
        self._phases: dict[AttemptId, _Phase] = {}  # of the traced parts, until they are gone

    @contextlib.contextmanager
    def exported(self) -> Iterator[None]:
        with open_tracer("spanloom-edge") as self._tracer:
            try:
                yield
            finally:
                for phase in self._phases.values():
                    phase.span.end()

    def note_instruction(self, instruction: Instruction) -> None:
        if self._tracer is NO_TRACER:
            return
        if isinstance(instruction, Hold | Adopt):
            if instruction.part.trace:
                self._begin(_PHASES[type(instruction)], instruction.part)
        elif name := _PHASES.get(type(instruction)):
            attempt = instruction.attempt if isinstance(instruction, Stop) else instruction.part.attempt
            if phase := self._phases.get(attempt):  # the part may have ended already
                self._begin(name, phase.part)

    def stamp(self, report: Observation) -> Observation:
        """Ends the part's current span, and adds it to the report as the parent of the gateway's span."""
        if not (self._phases and isinstance(report, _Report) and (phase := self._phases.get(report.attempt))):
            return report
        if code := _error_code(report):
            phase.span.set_status(trace.StatusCode.ERROR, code)
        if isinstance(report, PartRefused | PartEnded):
            self._phases.pop(report.attempt).span.end()
        else:
            self._begin("await commit" if isinstance(report, PartHeld) else "run", phase.part)
        return replace(report, traceparent=inject_context(phase.span).get("traceparent", ""))

    def _begin(self, name: str, part: Part) -> None:
        if before := self._phases.get(part.attempt):
            before.span.end()
        attributes: dict[str, str | int] = {
            "spanloom.job": part.attempt.job,
            "spanloom.attempt": part.attempt.number,
            "spanloom.cluster": self._cluster,
            "spanloom.workers": len(part.gang.placed.workers),
        }
        span = self._tracer.start_span(name, extract_context(part.trace), trace.SpanKind.CONSUMER, attributes)
        self._phases[part.attempt] = _Phase(part, span)


def _error_code(report: _Report) -> str:
    """Returns the report's error code, if any. Messages are left out, as they may quote the job's command."""
    if isinstance(report, PartRefused):
        return report.reason.code
    return report.outcome if isinstance(report, PartEnded) and report.outcome in ("failed", "lost") else ""
