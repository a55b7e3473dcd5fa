"""Signs one webhook's messages, and delivers them in order from a bounded queue."""

import asyncio
import base64
import hmac
import logging
import time
from collections import deque
from http import HTTPStatus

import aiohttp
from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Gauge

from spanloom_gateway.runtime.webhooks.positions import Position, StoredPosition
from spanloom_schemas.spec.webhooks import Webhook

_MAX_QUEUED = 1000
_ANSWER_WITHIN_S = 10
_FIRST_PAUSE_S = 1.0
_MAX_PAUSE_S = 60.0
_EXPIRES_AFTER_S = 3600.0
_PASSING_REFUSALS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

_logger = logging.getLogger(__name__)


class WebhookMetrics:
    """Totals over all webhooks: anyone may read them, so they name no tenant."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.messages = Counter(
            "spanloom_webhook_messages",
            "Messages, by what became of them. Any that is not `delivered` is lost.",
            ["outcome"],
            registry=registry,
        )
        self.failures = Counter("spanloom_webhook_failures", "Requests that failed.", registry=registry)
        self.queued = Gauge("spanloom_webhook_queued", "Messages yet to be delivered.", registry=registry)
        for outcome in ("delivered", "refused", "expired", "overflowed"):
            self.messages.labels(outcome)  # a series that first appears at 1 shows no increase


class Message(Struct, frozen=True):
    id: str
    body: bytes
    position: Position
    at_s: float


class _Failure(Struct, frozen=True):
    cause: str  # never a library's or the receiver's words, which may quote the address
    is_lasting: bool = False
    retry_after_s: float = 0


def signature(key: bytes, message_id: str, at_s: int, body: bytes) -> str:
    """Returns the `webhook-signature` header of Standard Webhooks 1.0."""
    digest = hmac.digest(key, f"{message_id}.{at_s}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def has_expired(at_s: float) -> bool:
    """Whether news of that time is too old to be sent."""
    return time.time() >= at_s + _EXPIRES_AFTER_S


class Sender:
    """A follower's queue holds the latest messages, of which it sends the rest if it comes to lead."""

    def __init__(
        self, webhook: Webhook, name: str, position: StoredPosition, metrics: WebhookMetrics
    ) -> None:
        self.webhook = webhook
        self.name = name
        self._position = position
        self._metrics = metrics
        self._queue = deque[Message]()
        self._has_news = asyncio.Event()
        self._is_sending = False
        self._last_cause: str | None = None

    def send_later(self, message: Message) -> None:
        """Queues a message, in place of the oldest if the queue is full."""
        self._queue.append(message)
        self._has_news.set()
        self._metrics.queued.inc(self._is_sending)
        if len(self._queue) > _MAX_QUEUED:
            self._queue.popleft()
            if self._is_sending:
                self._count("overflowed")

    async def run(self) -> None:
        """Delivers for one term of leadership, from where the last leader stopped."""
        served = await self._position.load()
        self._queue = deque(message for message in self._queue if message.position > served)
        self._is_sending = True
        self._metrics.queued.inc(len(self._queue))
        timeout = aiohttp.ClientTimeout(total=_ANSWER_WITHIN_S)
        try:
            async with aiohttp.ClientSession(
                timeout=timeout, cookie_jar=aiohttp.DummyCookieJar(), trust_env=True
            ) as session:
                while True:
                    await self._send_next(session)
        finally:
            self._is_sending = False
            self._metrics.queued.dec(len(self._queue))

    async def _send_next(self, session: aiohttp.ClientSession) -> None:
        while not self._queue:
            self._has_news.clear()
            await self._has_news.wait()
        message = self._queue.popleft()
        try:
            outcome = await self._deliver(session, message)
            await self._position.save(message.position)
        except asyncio.CancelledError:  # this gateway may lead again
            self._queue.appendleft(message)
            raise
        self._count(outcome)

    def _count(self, outcome: str) -> None:
        self._metrics.messages.labels(outcome).inc()
        self._metrics.queued.dec()

    async def _deliver(self, session: aiohttp.ClientSession, message: Message) -> str:
        """Tries until the message has an outcome, and returns that."""
        pause_s = _FIRST_PAUSE_S
        while not has_expired(message.at_s):
            failure = await self._post(session, message)
            self._log_change(failure.cause if failure else None)
            if failure is None:
                return "delivered"
            self._metrics.failures.inc()
            if failure.is_lasting:
                return "refused"
            await asyncio.sleep(max(pause_s, min(failure.retry_after_s, _EXPIRES_AFTER_S)))
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)
        return "expired"

    async def _post(self, session: aiohttp.ClientSession, message: Message) -> _Failure | None:
        now_s = int(time.time())
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message.id,
            "webhook-timestamp": str(now_s),
            "webhook-signature": signature(self.webhook.signing_key, message.id, now_s, message.body),
        }
        try:
            async with session.post(
                self.webhook.url, data=message.body, headers=headers, allow_redirects=False
            ) as reply:
                status, asked_s = reply.status, reply.headers.get("Retry-After", "")
        except Exception as error:  # nothing that a receiver does may stop the gateway
            return _Failure(type(error).__name__)
        if HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            return None
        is_lasting = status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _PASSING_REFUSALS
        return _Failure(f"status {status}", is_lasting, float(asked_s) if asked_s.isdecimal() else 0)

    def _log_change(self, cause: str | None) -> None:
        if cause and cause != self._last_cause:
            _logger.warning("%s fails: %s", self.name, cause)
        elif self._last_cause and not cause:
            _logger.info("%s works again", self.name)
        self._last_cause = cause
