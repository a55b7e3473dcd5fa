"""Exports OpenTelemetry spans, and carries trace context between the gateway and the edges."""

import contextlib
import os
from collections.abc import Iterator
from importlib.metadata import entry_points, version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from spanloom_schemas.errors import InputError
from spanloom_schemas.values import TraceContext

NO_TRACER = trace.NoOpTracer()

_EXPORTER_VARIABLE = "OTEL_TRACES_EXPORTER"
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}  # by protocol
_PROPAGATOR = TraceContextTextMapPropagator()


@contextlib.contextmanager
def open_tracer(service: str) -> Iterator[trace.Tracer]:
    """Yields a tracer as the OTEL_* variables configure it, or NO_TRACER without loading the SDK."""
    if not (names := _exporter_names()):
        yield NO_TRACER
        return
    from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    installed = entry_points(group="opentelemetry_traces_exporter")
    if missing := names - installed.names:
        cause = f"the exporter {min(missing)} is not installed; install its package"
        raise InputError(cause, source=_EXPORTER_VARIABLE)
    resource = Resource.create({SERVICE_NAME: service, SERVICE_VERSION: version("spanloom")})
    resource = resource.merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name in sorted(names):
        provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
    try:
        yield provider.get_tracer("spanloom")
    finally:
        provider.shutdown()


def inject_context(span: trace.Span) -> TraceContext:
    """Returns the span's W3C headers, which are empty if it belongs to no trace."""
    headers: TraceContext = {}
    if span is not trace.INVALID_SPAN:
        _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
    return headers


def extract_context(headers: TraceContext) -> Context:
    """Returns the context in which a new span is the child of the one that the headers describe."""
    return _PROPAGATOR.extract(headers)


def _exporter_names() -> set[str]:
    if _setting("OTEL_SDK_DISABLED").lower() == "true":
        return set()
    listed = _setting(_EXPORTER_VARIABLE) or ("otlp" if _otlp_setting("ENDPOINT") else "")
    names = {name.strip().lower() for name in listed.split(",")} - {"", "none"}
    return {_otlp_exporter() if name == "otlp" else name for name in names}


def _otlp_exporter() -> str:
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol not in _OTLP_EXPORTERS:
        cause = f"expected {' or '.join(_OTLP_EXPORTERS)}, not {protocol}"
        raise InputError(cause, source="OTEL_EXPORTER_OTLP_PROTOCOL")
    return _OTLP_EXPORTERS[protocol]


def _otlp_setting(name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()
