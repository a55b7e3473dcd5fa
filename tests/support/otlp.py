"""An OTLP receiver on loopback, which keeps the spans that it is sent."""

import contextlib
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.web import serving


@contextlib.contextmanager
def receiver():
    """Gives a server with `url` and `spans()`."""
    with serving(lambda request: (200 if request.path == "/v1/traces" else 404, b"")) as server:
        server.spans = lambda: [span for request in list(server.requests) for span in _spans_in(request.body)]
        yield server


def _spans_in(body):
    for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
        service = _plain(resource.resource.attributes)["service.name"]
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            yield SimpleNamespace(
                name=span.name,
                service=service,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                links=[link.span_id.hex() for link in span.links],
                attributes=_plain(span.attributes),
                fault=span.status.message,
                seconds=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
            )


def _plain(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}
