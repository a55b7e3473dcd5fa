"""What each tenant may use of a gateway, so that none can crowd out the others.

A tenant that has had its share of the thread waits for its next turn. One that sends too much, or has too
much open, is refused. Admins are exempt, so that they can revoke a flooding token.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from spanloom_gateway.api.auth.authorization import Caller
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.runtime.process.tasks import run_in_turns

T = TypeVar("T")

THREAD_SHARE = 0.5
MAX_STREAMS = 128
MAX_HELD_BYTES = 64 * 2**20
LOG_BYTES_PER_S = 2**20
LOG_BURST_BYTES = 64 * 2**20

_REQUEST_BURST_S = 2.0  # a tenant that has been quiet may send this long's worth at once
_THREAD_BURST_S = 0.025
_STEP_S = 0.005  # a request that has run this long without a break gives way


class RateLimitedError(RefusedError):
    """The tenant is at a limit, and the request has changed nothing."""

    def __init__(self, message: str, retry_after_s: float = 1) -> None:
        super().__init__("rate_limited", message)
        self.retry_after_s = math.ceil(retry_after_s)


class Service(Struct, frozen=True):
    """Something that serves requests in the order in which they come.

    A tenant may fill only so many places in its queue, and so another tenant waits behind no more than those.
    """

    name: str
    places: int


class Bucket:
    """A leaky bucket. It can be overfilled, since some costs are known only afterwards."""

    def __init__(self, per_s: float, burst: float) -> None:
        self.per_s, self._burst_s = per_s, burst / per_s
        self._empty_at_s = -math.inf

    def add(self, amount: float) -> None:
        self._empty_at_s = max(self._empty_at_s, time.monotonic()) + amount / self.per_s

    def wait_s(self, amount: float = 0) -> float:
        """Returns how long it will be until the amount fits."""
        return max(self._empty_at_s + amount / self.per_s - self._burst_s - time.monotonic(), 0)


class Allowance:
    """One tenant's use of this gateway."""

    def __init__(self, name: str, max_requests_per_s: int) -> None:
        self.name = name
        self.requests = Bucket(max_requests_per_s, max_requests_per_s * _REQUEST_BURST_S)
        self.thread_s = Bucket(THREAD_SHARE, _THREAD_BURST_S)
        self.log_bytes = Bucket(LOG_BYTES_PER_S, LOG_BURST_BYTES)
        self.held_bytes = 0
        self.streams = 0
        self._resting, self._entering = asyncio.Lock(), asyncio.Lock()
        self._queues: dict[Service, tuple[asyncio.Lock, asyncio.Semaphore]] = {}

    async def rest(self) -> None:
        """Waits, behind the tenant's other requests, until it is within its share of the thread."""
        if self._resting.locked() or self.thread_s.wait_s():
            async with self._resting:
                while wait_s := self.thread_s.wait_s():  # noqa: ASYNC110
                    await asyncio.sleep(wait_s)

    async def enter(self) -> None:
        """Rests for a new request. They join the line one by one, so that those under way can finish."""
        async with self._entering:
            await self.rest()

    def queue_for(self, service: Service) -> tuple[asyncio.Lock, asyncio.Semaphore]:
        """Returns the door of the tenant's line for a service, and its free places."""
        if service not in self._queues:
            self._queues[service] = asyncio.Lock(), asyncio.Semaphore(service.places)
        return self._queues[service]


# Every request enters these two, and `contextlib` would take several times as long.
class _Holding(Struct):
    allowances: Sequence[Allowance]
    size: int

    def __enter__(self) -> None:
        for allowance in self.allowances:
            allowance.held_bytes += self.size

    def __exit__(self, *_: object) -> None:
        for allowance in self.allowances:
            allowance.held_bytes -= self.size


class _Places(Struct):
    allowances: Sequence[Allowance]
    service: Service
    count: int
    held: list[asyncio.Semaphore]

    async def __aenter__(self) -> None:
        try:
            for allowance in self.allowances:  # always in one order, so callers cannot deadlock
                door, free = allowance.queue_for(self.service)
                async with door:  # or two requests could each hold some places, and wait for the other's
                    for _ in range(min(self.count, self.service.places)):
                        await free.acquire()
                        self.held.append(free)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        for free in self.held:
            free.release()


class Meter:
    """Charges one request to each of its caller's allowances."""

    def __init__(self, allowances: Sequence[Allowance] = ()) -> None:
        self.allowances = allowances
        self._resumed_s = time.perf_counter()

    def run(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Awaits the work, and charges the time for which it holds the thread between its awaits."""
        return run_in_turns(work, self._begin_turn, self._end_turn)

    def _begin_turn(self) -> None:
        self._resumed_s = time.perf_counter()

    def _end_turn(self) -> None:
        if self.allowances:
            self.charge_thread(time.perf_counter() - self._resumed_s)

    def charge_thread(self, seconds: float) -> None:
        for allowance in self.allowances:
            allowance.thread_s.add(seconds)

    def has_run_long(self) -> bool:
        return time.perf_counter() > self._resumed_s + _STEP_S

    async def enter(self, cost_s: float) -> None:
        """Waits for a new request's first turn, and charges what it cost before it could be measured."""
        for allowance in self.allowances:
            await allowance.enter()
        self.charge_thread(cost_s)

    async def pace(self) -> None:
        """Waits for the caller's turn on the thread. Call it before any work that may be slow."""
        if self.has_run_long():
            await asyncio.sleep(0)
        for allowance in self.allowances:
            await allowance.rest()

    def count_request(self) -> None:
        """Raises RateLimitedError if the caller sends too many."""
        for allowance in self.allowances:
            if wait_s := allowance.requests.wait_s(1):
                most = f"{allowance.requests.per_s:,} requests a second at most"
                raise RateLimitedError(f"{allowance.name} may send {most}", wait_s)
        for allowance in self.allowances:
            allowance.requests.add(1)

    def count_log_bytes(self, size: int) -> None:
        """Raises RateLimitedError if the caller writes too much."""
        for allowance in self.allowances:
            if wait_s := allowance.log_bytes.wait_s(size):
                most = f"{LOG_BYTES_PER_S / 2**20:g} MiB a second at most"
                raise RateLimitedError(f"{allowance.name} may add to the log at {most}", wait_s)
        for allowance in self.allowances:
            allowance.log_bytes.add(size)

    def check_memory(self) -> None:
        """Raises RateLimitedError if the caller's open requests hold too much."""
        for allowance in self.allowances:
            if allowance.held_bytes > MAX_HELD_BYTES:
                raise RateLimitedError(
                    f"the open requests of {allowance.name} may hold {MAX_HELD_BYTES / 2**20:g} MiB at most; "
                    "send fewer at once, and read their answers"
                )

    def holding(self, size: int) -> contextlib.AbstractContextManager[None]:
        """Counts bytes as held in memory for the caller."""
        return _Holding(self.allowances, size)

    @contextlib.contextmanager
    def streaming(self) -> Iterator[None]:
        """Counts an open stream. Raises RateLimitedError if the caller has too many."""
        for allowance in self.allowances:
            if allowance.streams >= MAX_STREAMS:
                raise RateLimitedError(f"{allowance.name} may have {MAX_STREAMS} streams open at most")
        for allowance in self.allowances:
            allowance.streams += 1
        try:
            yield
        finally:
            for allowance in self.allowances:
                allowance.streams -= 1

    def queued_for(self, service: Service, places: int = 1) -> contextlib.AbstractAsyncContextManager[None]:
        """Waits for some of the caller's places in a service's queue, and holds them."""
        return _Places(self.allowances, service, places, [])


class Limits:
    """The allowances. Their names come from admins' grants and from routes, so callers cannot add to them."""

    def __init__(self, max_requests_per_s: int) -> None:
        self._max_requests_per_s = max_requests_per_s
        self._by_name: dict[str, Allowance] = {}

    def of_caller(self, caller: Caller) -> list[Allowance]:
        if caller.has("admin"):
            return []
        return [self.named(f"tenant {path}") for path in caller.subtrees] or [self.named("the auditors")]

    def named(self, name: str) -> Allowance:
        if name not in self._by_name:
            self._by_name[name] = Allowance(name, self._max_requests_per_s)
        return self._by_name[name]
