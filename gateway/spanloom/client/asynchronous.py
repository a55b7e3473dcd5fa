"""The asyncio client. Its methods are documented on the blocking client."""

import asyncio
import contextlib
import urllib.parse
import urllib.request
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Self, Unpack

import aiohttp

from spanloom.client import routes
from spanloom.client.address import find_gateway, tls_context_for
from spanloom.client.async_sessions import AsyncSession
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
from spanloom.client.sessions import opening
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


class AsyncClient:
    """`Client` for asyncio. It keeps connections open, so use it with `async with`, or call `aclose`."""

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
        self._retries, self._on_warning = retries, on_warning
        self._timeout = aiohttp.ClientTimeout(sock_connect=timeout_s, sock_read=timeout_s)
        self._tls, self._proxy = tls_context_for(self._gateway.url), _proxy_for(self._gateway.url)
        self._session: aiohttp.ClientSession | None = None  # it can be made only inside a running loop

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def submit(self, spec: Spec, *, key: str | None = None) -> JobRecord:
        return await self._send(routes.submit(spec, key))

    async def resubmit(
        self,
        job: JobOrId,
        *,
        priority: int | None = None,
        time_limit_s: float | None = None,
        key: str | None = None,
    ) -> JobRecord:
        return await self._send(routes.resubmit(job, priority, time_limit_s, key))

    async def plan(self, spec: Spec) -> Plan:
        return await self._send(routes.plan(spec))

    async def job(self, job: JobOrId) -> JobRecord:
        return await self._send(routes.read(job))

    async def jobs(self, **filters: Unpack[Filters]) -> AsyncIterator[JobRecord]:
        cursor = None
        while True:
            page = await self._send(routes.page(filters, cursor))
            for record in page.jobs:
                yield record
            if (cursor := page.next) is None:
                return

    async def queue(self, *, limit: int = 100) -> QueueView:
        return await self._send(routes.queue(limit))

    async def why(self, job: JobOrId) -> Why:
        return await self._send(routes.why(job))

    async def timeline(self, job: JobOrId) -> Timeline:
        return await self._send(routes.timeline(job))

    async def change(self, job: JobOrId, **changes: Unpack[Changes]) -> JobRecord:
        return await self._send(routes.change(job, changes))

    async def cancel(self, job: JobOrId) -> JobRecord:
        return await self._send(routes.cancel(job))

    async def watch(self, job: JobOrId, *, timeout_s: float | None = None) -> AsyncIterator[JobRecord]:
        watch = Poller(timeout_s)
        while True:
            if watch.has_changed(record := await self.job(job)):
                yield record
            if has_ended(record):
                return
            await asyncio.sleep(watch.pause_s(record))

    async def wait(self, job: JobOrId, *states: JobState, timeout_s: float | None = None) -> JobRecord:
        check_states(states)
        async for record in self.watch(job, timeout_s=timeout_s):
            if record.state in states:
                break
        return record

    async def logs(
        self, job: JobOrId, *, worker: int = 0, attempt: int | None = None, tail: int | None = None
    ) -> AsyncIterator[bytes]:
        record, offset = await self.job(job), 0
        while (output := await self._send(routes.output(record, worker, attempt, offset, tail))).data:
            offset, tail = output.offset + len(output.data), None
            yield output.data

    async def log_lines(
        self, job: JobOrId, *, attempt: int | None = None, tail: int | None = None
    ) -> AsyncIterator[LogLine]:
        merge = Interleaver(await self.job(job), attempt, tail)
        while request := merge.wanted():
            try:
                merge.feed(await self._send(request))
            except RefusalError as error:
                merge.feed_refusal(error)
            for line in merge.lines():
                yield line

    async def exec(
        self, job: JobOrId, command: Sequence[str] = (), *, worker: int = 0, terminal: Terminal | None = None
    ) -> AsyncSession:
        return AsyncSession(self._send, job, await self._send(opening(job, command, worker, terminal)))

    async def slices(self) -> list[SliceView]:
        return (await self._send(routes.SLICES)).slices

    async def endpoints(self, service: JobOrId) -> list[ReadyEndpoint]:
        return (await self._send(routes.endpoints(service))).endpoints

    async def calendar(self) -> list[CalendarEntry]:
        """Returns the bookings and maintenance that have not ended, the earliest first."""
        return (await self._send(routes.CALENDAR)).entries

    async def add_entry(self, entry: routes.Entry) -> CalendarEntry:
        """Books GPUs for a tenant, or plans maintenance. It is refused if it could not be kept."""
        return await self._send(routes.add_entry(entry))

    async def cancel_entry(self, name: str) -> CalendarEntry:
        return await self._send(routes.cancel_entry(name))

    async def region(self) -> RegionView:
        return await self._send(routes.REGION)

    async def tenants(self) -> TenantTree:
        return await self._send(routes.TENANTS)

    async def health(self) -> HealthView:
        return await self._send(routes.HEALTH)

    async def trust(self, cluster: str, node: str) -> Offender:
        return await self._send(routes.trust(cluster, node))

    async def usage(
        self, *by: UsageKey, from_s: float | None = None, to_s: float | None = None
    ) -> UsageTable:
        return await self._send(routes.usage(by, from_s, to_s))

    async def renew_token(self) -> TokenView:
        return await self._send(routes.RENEWAL)

    async def sequence(self) -> int:
        return (await self._send(routes.POSITION)).sequence

    async def events(self, *, since: int | None = None) -> AsyncGenerator[LogEntry, None]:
        since = await self.sequence() if since is None else since
        retries = Retries(routes.events(since), self._retries)
        while True:
            reader = EntryReader()
            try:
                async with self._open(routes.events(since)) as reply:
                    async for chunk in reply.content.iter_any():
                        retries.reset()
                        for entry in reader.feed(chunk):
                            since = entry.sequence
                            yield entry
                raise network_error(self._gateway, "it ended the event stream")
            except ClientError as error:
                await asyncio.sleep(retries.pause_s_after(error))

    async def call(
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
        return await self._send(routes.any_route(method, path, type_, body, query, key))

    async def _send(self, request: Request[T]) -> T:
        retries = Retries(request, self._retries)
        while True:
            try:
                async with self._open(request) as reply:
                    return request.decode(self._gateway, await reply.read())
            except ClientError as error:
                await asyncio.sleep(retries.pause_s_after(error))

    @contextlib.asynccontextmanager
    async def _open(self, request: Request[T]) -> AsyncIterator[aiohttp.ClientResponse]:
        gateway = self._gateway
        self._session = self._session or aiohttp.ClientSession(timeout=self._timeout, proxy=self._proxy)
        try:
            async with self._session.request(
                request.method,
                request.url(gateway),
                data=request.content(),
                headers=request.headers(gateway),
                ssl=self._tls or True,
                allow_redirects=False,
            ) as reply:
                if not 200 <= reply.status < 300:
                    body, retry_after = await _read_error_body(reply), reply.headers.get("Retry-After", "")
                    raise response_error(gateway, reply.status, body, retry_after)
                for warning in filter(str.isprintable, reply.headers.getall(WARNING_HEADER, [])):
                    self._on_warning(warning)
                yield reply
        except aiohttp.ClientConnectorError as error:
            raise network_error(gateway, error.__cause__ or error) from error
        except (aiohttp.ClientError, OSError) as error:
            raise network_error(gateway, error) from error


async def _read_error_body(reply: aiohttp.ClientResponse) -> bytes:
    try:
        return await reply.content.readexactly(CHUNK_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial


def _proxy_for(url: str) -> str | None:
    """Returns the proxy that urllib would use. aiohttp's `trust_env` would also send .netrc's credentials."""
    parts = urllib.parse.urlsplit(url)
    is_direct = is_loopback(url) or urllib.request.proxy_bypass(parts.netloc)
    return None if is_direct else urllib.request.getproxies().get(parts.scheme)
