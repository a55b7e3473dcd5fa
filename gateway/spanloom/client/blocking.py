"""The blocking client."""

import contextlib
import http.client
import ssl
import time
import urllib.error
import urllib.request
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Unpack

from spanloom.client import routes
from spanloom.client.address import find_gateway, trust_for
from spanloom.client.exchange import (
    CHUNK_BYTES,
    RETRIES,
    TIMEOUT_S,
    Request,
    Retries,
    T,
    error_in_answer,
    error_in_network,
)
from spanloom.client.following import EntryReader, LogEntry, Watch, check_states, has_ended
from spanloom.client.routes import Changes, Filters, JobOrId, Spec
from spanloom.errors import ClientError
from spanloom_schemas.api.access import WARNING_HEADER
from spanloom_schemas.api.jobs import JobRecord, JobState, Plan, ReadyEndpoint, SliceView, Why
from spanloom_schemas.api.region import RegionView, TenantTree
from spanloom_schemas.spec.access import is_loopback


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would carry the token to wherever a redirect points."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Transport:
    """Reaches any route."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout_s: float = TIMEOUT_S,
        retries: int = RETRIES,
        on_warning: Callable[[str], object] = warnings.warn,
    ) -> None:
        self._gateway = find_gateway(url, token)
        self._timeout_s, self._retries, self._on_warning = timeout_s, retries, on_warning
        proxies = urllib.request.ProxyHandler({} if is_loopback(self._gateway.url) else None)
        # Given none, Python 3.12 and later load every authority, even for plain HTTP.
        trust = trust_for(self._gateway.url) or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls = urllib.request.HTTPSHandler(context=trust)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects, tls)

    def call(
        self,
        method: str,
        path: str,
        type_: type[T],
        /,
        body: object = None,
        *,
        key: str = "",
        **query: object,
    ) -> T:
        """Sends a request to any route, and decodes the answer as `type_`."""
        return self._send(routes.any_route(method, path, type_, body, query, key))

    def _send(self, request: Request[T]) -> T:
        retries = Retries(request, self._retries)
        while True:
            try:
                with self._open(request) as reply:
                    return request.decode(self._gateway, reply.read())
            except ClientError as error:
                time.sleep(retries.pause_s_after(error))

    def _chunks(self, request: Request[bytes]) -> Iterator[bytes]:
        with self._open(request) as reply:
            yield from iter(lambda: reply.read1(CHUNK_BYTES), b"")

    @contextlib.contextmanager
    def _open(self, request: Request[T]) -> Iterator[http.client.HTTPResponse]:
        gateway = self._gateway
        sent = urllib.request.Request(
            request.url(gateway), request.content(), request.headers(gateway), method=request.method
        )
        try:
            try:
                reply: http.client.HTTPResponse = self._opener.open(sent, timeout=self._timeout_s)
            except urllib.error.HTTPError as error:
                with error:
                    raise error_in_answer(gateway, error.code, error.read(CHUNK_BYTES)) from None
            with reply:
                for warning in filter(str.isprintable, reply.headers.get_all(WARNING_HEADER, [])):
                    self._on_warning(warning)
                yield reply
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise error_in_network(gateway, cause) from error


class Client(Transport):
    """Speaks to a region: the one given, the one that the environment names, or a local `spanloom up`.

    It holds no connection between requests, so it needs no closing, and threads may share it.
    """

    def submit(self, spec: Spec, *, key: str | None = None) -> JobRecord:
        """Returns once the job is in the log. Submissions with the same key make one job."""
        return self._send(routes.submit(spec, key))

    def plan(self, spec: Spec) -> Plan:
        """Says where the job would go now, and changes nothing."""
        return self._send(routes.plan(spec))

    def job(self, job: JobOrId) -> JobRecord:
        return self._send(routes.read(job))

    def jobs(self, **filters: Unpack[Filters]) -> Iterator[JobRecord]:
        """Oldest first. Each page is fetched when it is reached."""
        cursor = None
        while True:
            page = self._send(routes.page(filters, cursor))
            yield from page.jobs
            if (cursor := page.next) is None:
                return

    def why(self, job: JobOrId) -> Why:
        """Says why the job waits, or why it is where it is."""
        return self._send(routes.why(job))

    def change(self, job: JobOrId, **changes: Unpack[Changes]) -> JobRecord:
        """Returns once the change is in the log, which is before it has had its effect."""
        return self._send(routes.change(job, changes))

    def cancel(self, job: JobOrId) -> JobRecord:
        return self._send(routes.cancel(job))

    def watch(self, job: JobOrId, *, timeout_s: float | None = None) -> Iterator[JobRecord]:
        """The record now and whenever its state, reason or run is seen to change, until it has ended."""
        watch = Watch(timeout_s)
        while True:
            if watch.is_news(record := self.job(job)):
                yield record
            if has_ended(record):
                return
            time.sleep(watch.pause_s(record))

    def wait(self, job: JobOrId, *states: JobState, timeout_s: float | None = None) -> JobRecord:
        """Until the job is in one of the states, or has ended. Raises TimeoutError."""
        check_states(states)
        return next(
            record
            for record in self.watch(job, timeout_s=timeout_s)
            if record.state in states or has_ended(record)
        )

    def logs(self, job: JobOrId, *, worker: int = 0, attempt: int | None = None) -> Iterator[bytes]:
        """What a worker has printed so far, in pieces."""
        record, offset = self.job(job), 0
        while chunk := self._send(routes.output(record, worker, attempt, offset)):
            offset += len(chunk)
            yield chunk

    def slices(self) -> list[SliceView]:
        return self._send(routes.SLICES).slices

    def endpoints(self, service: JobOrId) -> list[ReadyEndpoint]:
        """Where the service's ready replicas listen."""
        return self._send(routes.endpoints(service)).endpoints

    def region(self) -> RegionView:
        return self._send(routes.REGION)

    def tenants(self) -> TenantTree:
        return self._send(routes.TENANTS)

    def sequence(self) -> int:
        """The log's newest, from which `events` can follow on."""
        return self._send(routes.POSITION).sequence

    def events(self, *, since: int | None = None) -> Generator[LogEntry, None, None]:
        """Every entry after a sequence, once and in order, through broken connections."""
        since = self.sequence() if since is None else since
        retries = Retries(routes.events(since), self._retries)
        while True:
            reader = EntryReader()
            try:
                for chunk in self._chunks(routes.events(since)):
                    retries.note_success()
                    for entry in reader.feed(chunk):
                        since = entry.sequence
                        yield entry
                raise error_in_network(self._gateway, "it ended the event stream")
            except ClientError as error:
                time.sleep(retries.pause_s_after(error))
