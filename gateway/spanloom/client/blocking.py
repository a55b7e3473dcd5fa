"""The blocking client. It uses the standard library's HTTP, which is the quickest to import."""

import contextlib
import http.client
import ssl
import sys
import time
import urllib.error
import urllib.request
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Unpack

from spanloom.client import routes
from spanloom.client.address import find_gateway, tls_context_for
from spanloom.client.output import Interleaver, LogLine
from spanloom.client.request import (
    CHUNK_BYTES,
    RETRIES,
    TIMEOUT_S,
    Request,
    Retries,
    T,
    network_error,
    response_error,
)
from spanloom.client.routes import Changes, Filters, JobOrId, Spec
from spanloom.client.sessions import Session, opening
from spanloom.client.watch import EntryReader, LogEntry, Poller, check_states, has_ended
from spanloom.errors import ClientError, RefusalError
from spanloom_schemas.api.access import WARNING_HEADER, TokenView
from spanloom_schemas.api.calendar import CalendarEntry
from spanloom_schemas.api.console import QueueView
from spanloom_schemas.api.health import HealthView, Offender
from spanloom_schemas.api.jobs import JobRecord, JobState, Plan, ReadyEndpoint, SliceView, Why
from spanloom_schemas.api.region import RegionView, TenantTree
from spanloom_schemas.api.timeline import Timeline
from spanloom_schemas.api.usage import UsageKey, UsageTable
from spanloom_schemas.spec.access import is_loopback
from spanloom_schemas.wire.sessions import Terminal


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, since urllib would send the token to wherever one points."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Client:
    """The client of one region: the one given, the one that the environment names, or a local `spanloom up`.

    It holds no connection between requests, so it needs no closing, and threads may share it.
    """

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
        # Given no context, Python 3.12 and later load every CA certificate, even for plain HTTP.
        context = tls_context_for(self._gateway.url) or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls = urllib.request.HTTPSHandler(context=context)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects, tls)

    def submit(self, spec: Spec, *, key: str | None = None) -> JobRecord:
        """Submits a job, and returns its record once it is in the log. The same key makes the same job."""
        return self._send(routes.submit(spec, key))

    def resubmit(
        self,
        job: JobOrId,
        *,
        priority: int | None = None,
        time_limit_s: float | None = None,
        key: str | None = None,
    ) -> JobRecord:
        """Submits a job that has ended again, and returns the new job's record."""
        return self._send(routes.resubmit(job, priority, time_limit_s, key))

    def plan(self, spec: Spec) -> Plan:
        """Returns where the job would be placed now, and changes nothing."""
        return self._send(routes.plan(spec))

    def job(self, job: JobOrId) -> JobRecord:
        """Returns the job's record as it is now."""
        return self._send(routes.read(job))

    def jobs(self, **filters: Unpack[Filters]) -> Iterator[JobRecord]:
        """Yields the matching jobs, oldest first. Each page is fetched when it is reached.

        The filters are `name`, `tenant`, `submitted_by` and `state`, and `array` and `slice`, which take
        an id.
        """
        cursor = None
        while True:
            page = self._send(routes.page(filters, cursor))
            yield from page.jobs
            if (cursor := page.next) is None:
                return

    def queue(self, *, limit: int = 100) -> QueueView:
        """Returns the first waiting jobs in the order of their turns, with estimated starts."""
        return self._send(routes.queue(limit))

    def why(self, job: JobOrId) -> Why:
        """Returns why the job waits, or why it was placed where it is."""
        return self._send(routes.why(job))

    def timeline(self, job: JobOrId) -> Timeline:
        """Returns the job's runs in brief, with why each ended and what was lost."""
        return self._send(routes.timeline(job))

    def change(self, job: JobOrId, **changes: Unpack[Changes]) -> JobRecord:
        """Changes a job. Returns once the change is in the log, which is before it takes effect.

        It takes `priority`, `suspended` and `time_limit_s`, where 0 removes the limit; a slice's `gpus`;
        and a service's `replicas`, `schedule`, `rollout`, `image`, `command`, `template`, `roles`,
        `per_cluster` and `env`. That last is merged, and None removes a variable.
        """
        return self._send(routes.change(job, changes))

    def cancel(self, job: JobOrId) -> JobRecord:
        """Ends a job, a slice or a service."""
        return self._send(routes.cancel(job))

    def watch(self, job: JobOrId, *, timeout_s: float | None = None) -> Iterator[JobRecord]:
        """Yields the job's record now, and at each change of state, reason or run, until it has ended."""
        watch = Poller(timeout_s)
        while True:
            if watch.has_changed(record := self.job(job)):
                yield record
            if has_ended(record):
                return
            time.sleep(watch.pause_s(record))

    def wait(self, job: JobOrId, *states: JobState, timeout_s: float | None = None) -> JobRecord:
        """Returns the record once the job is in one of the states, or has ended. Raises TimeoutError."""
        check_states(states)
        return next(
            record
            for record in self.watch(job, timeout_s=timeout_s)
            if record.state in states or has_ended(record)
        )

    def logs(
        self, job: JobOrId, *, worker: int = 0, attempt: int | None = None, tail: int | None = None
    ) -> Iterator[bytes]:
        """Yields what is kept of a worker's output, or its last `tail` lines, in chunks."""
        record, offset = self.job(job), 0
        while (output := self._send(routes.output(record, worker, attempt, offset, tail))).data:
            offset, tail = output.offset + len(output.data), None
            yield output.data

    def log_lines(
        self, job: JobOrId, *, attempt: int | None = None, tail: int | None = None
    ) -> Iterator[LogLine]:
        """Yields the lines of all workers, or the last `tail` of each, in the order of their times.

        Each has `worker`, `time_s` and `data`.
        """
        return self._interleave(Interleaver(self.job(job), attempt, tail))

    def _interleave(self, merge: Interleaver) -> Iterator[LogLine]:
        while request := merge.wanted():
            try:
                merge.feed(self._send(request))
            except RefusalError as error:
                merge.feed_refusal(error)
            yield from merge.lines()

    def exec(
        self, job: JobOrId, command: Sequence[str] = (), *, worker: int = 0, terminal: Terminal | None = None
    ) -> Session:
        """Starts a command, or else a shell, inside a worker of the caller's own job.

        Use the session in `with`. It takes `write(data, is_last=False)` and
        `resize(Terminal(rows, columns))`. Its `output()` yields pairs of standard output and error, and
        then it has an `exit_code`.
        """
        return Session(self._send, job, self._send(opening(job, command, worker, terminal)))

    def slices(self) -> list[SliceView]:
        """Returns the slices that have not ended, with their use."""
        return self._send(routes.SLICES).slices

    def endpoints(self, service: JobOrId) -> list[ReadyEndpoint]:
        """Returns the addresses of the service's ready replicas."""
        return self._send(routes.endpoints(service)).endpoints

    def calendar(self) -> list[CalendarEntry]:
        """Returns the bookings and maintenance that have not ended, the earliest first."""
        return self._send(routes.CALENDAR).entries

    def add_entry(self, entry: routes.Entry) -> CalendarEntry:
        """Books GPUs for a tenant, or plans maintenance. It is refused if it could not be kept."""
        return self._send(routes.add_entry(entry))

    def cancel_entry(self, name: str) -> CalendarEntry:
        """Cancels a booking or maintenance, or ends it early."""
        return self._send(routes.cancel_entry(name))

    def region(self) -> RegionView:
        """Returns the clusters and the spine, with their use and health."""
        return self._send(routes.REGION)

    def tenants(self) -> TenantTree:
        """Returns the tenant tree, with its floors, use and shares."""
        return self._send(routes.TENANTS)

    def health(self) -> HealthView:
        """Returns the devices and links that are unwell, and the repeat offenders with their evidence."""
        return self._send(routes.HEALTH)

    def trust(self, cluster: str, node: str) -> Offender:
        """Clears the failures that count against a node."""
        return self._send(routes.trust(cluster, node))

    def usage(self, *by: UsageKey, from_s: float | None = None, to_s: float | None = None) -> UsageTable:
        """Returns GPU-hours, to an auditor, by any of tenant, user, job, cluster, model and day.

        The gateway replays its whole log, so a long one needs a longer `timeout_s`.
        """
        return self._send(routes.usage(by, from_s, to_s))

    def renew_token(self) -> TokenView:
        """Renews this client's token, as far as the admin who issued it allowed."""
        return self._send(routes.RENEWAL)

    def sequence(self) -> int:
        """Returns the log's newest sequence, from which `events` can follow on."""
        return self._send(routes.POSITION).sequence

    def events(self, *, since: int | None = None) -> Generator[LogEntry, None, None]:
        """Yields every log entry after `since`, once and in order, and reconnects when it must.

        A member gets only the events of the hardware and of its own jobs.
        """
        since = self.sequence() if since is None else since
        retries = Retries(routes.events(since), self._retries)
        while True:
            reader = EntryReader()
            try:
                for chunk in self._chunks(routes.events(since)):
                    retries.reset()
                    for entry in reader.feed(chunk):
                        since = entry.sequence
                        yield entry
                raise network_error(self._gateway, "it ended the event stream")
            except ClientError as error:
                time.sleep(retries.pause_s_after(error))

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
        """Sends a request to any route, and decodes the answer as `type_`.

        That may be `dict` or `bytes`.
        """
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
                    body, retry_after = error.read(CHUNK_BYTES), error.headers.get("Retry-After", "")
                    raise response_error(gateway, error.code, body, retry_after) from None
            with reply:
                for warning in filter(str.isprintable, reply.headers.get_all(WARNING_HEADER, [])):
                    self._on_warning(warning)
                yield reply
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise network_error(gateway, cause) from error


class CommandClient(Client):
    """The command line's client, with methods that are kept out of the public API."""

    def send(self, request: Request[T]) -> T:
        return self._send(request)

    def interleave(self, merge: Interleaver) -> Iterator[LogLine]:
        return self._interleave(merge)

    def get(self, path: str, type_: type[T], **query: object) -> T:
        return self._send(Request("GET", path, type_, query=query))

    def stream(self, path: str, **query: object) -> Iterator[bytes]:
        """Yields a response's body in chunks. It retries only a rate limit, which comes before any chunk."""
        request = Request("GET", path, bytes, query=query)
        retries = Retries(request, self._retries)
        while True:
            try:
                yield from self._chunks(request)
                return
            except ClientError as error:
                if error.code != "rate_limited":
                    raise
                time.sleep(retries.pause_s_after(error))

    def answers(self, path: str) -> bool:
        """Returns whether a single GET of the path succeeds."""
        with contextlib.suppress(ClientError), self._open(Request("GET", path, bytes)):
            return True
        return False


def connect() -> CommandClient:
    """Returns a client that prints the gateway's warnings to standard error."""
    return CommandClient(on_warning=lambda warning: print(f"Warning: {warning}", file=sys.stderr))
