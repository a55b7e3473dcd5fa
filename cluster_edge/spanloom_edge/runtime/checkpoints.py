"""Serves the checkpoint URLs, at which a run polls for a request to save and reports its progress."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_edge.runtime.backend import Emit
from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.parsing.documents import parse_json
from spanloom_schemas.spec.edge import Advertise
from spanloom_schemas.values import Count, Document

LOOPBACK = "127.0.0.1"
_MAX_WAIT_S = 3600
_MAX_BODY_BYTES = 64 * 1024


class Report(Document, frozen=True):
    """The body of a POST. The path is later passed in an environment variable, so it cannot hold a NUL."""

    path: Annotated[str, Meta(pattern=r"^[^\x00]+\Z", max_length=4096)] | None = None
    step: Count | None = None
    final: bool = False
    alive: bool = False  # it is at work on something that is no step

    def __post_init__(self) -> None:
        if self.path is None and self.step is None and not (self.final or self.alive):
            raise ValueError(
                "give the checkpoint's `path`, a `step`, `alive: true`, or `final: true` to acknowledge"
            )


class Channel:
    """The state behind one part's checkpoint URL."""

    def __init__(self, url: str, attempt: AttemptId) -> None:
        self.url, self.attempt = url, attempt
        self.polled = False
        self.notified = False  # a worker has seen the request, so a clean exit may be its answer
        self.saved_path: str | None = None  # the last that was reported
        self.before_final_answer: Callable[[], Awaitable[None]] | None = None
        self._save_by_s: float | None = None
        self._changed = asyncio.Event()

    @property
    def secret(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def requested(self) -> bool:
        return self._save_by_s is not None

    def request(self, seconds_left: float) -> None:
        self._save_by_s = time.monotonic() + seconds_left
        self._changed.set()

    def close(self) -> None:
        self._changed.set()

    async def poll(self, wait_s: float) -> None:
        self.polled = True
        await wait_up_to(wait_s, self._changed.wait())

    def respond(self) -> dict[str, object]:
        if self._save_by_s is None:
            return {"requested": False, "seconds_left": None}
        self.notified = True
        return {"requested": True, "seconds_left": round(max(self._save_by_s - time.monotonic(), 0), 3)}


class CheckpointServer:
    def __init__(self, core: Reconciler, emit: Emit, advertise: Advertise | None = None) -> None:
        """With nothing to advertise, it listens on any loopback port, and its URLs end with the process."""
        self._core, self._emit, self._advertise = core, emit, advertise
        # Until the edge has adopted its runs, an unknown URL may be a good one.
        self.knows_every_run = advertise is None
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_route("*", "/checkpoint/{secret}", self._handle)
        # An access log would hold the secrets. A poller that hangs up must not count as notified.
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        self._channels: dict[str, Channel] = {}  # by secret

    async def start(self) -> None:
        await self._runner.setup()
        host, port = (self._advertise.listen, self._advertise.port) if self._advertise else (LOOPBACK, 0)
        await web.TCPSite(self._runner, host, port).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    def open(self, attempt: AttemptId, secret: str | None = None) -> Channel:
        """Opens a part's URL. Passing `secret` reopens a URL from before the edge restarted."""
        secret = secret or secrets.token_urlsafe(24)
        channel = self._channels[secret] = Channel(self._url(secret), attempt)
        return channel

    def close_channel(self, channel: Channel) -> None:
        del self._channels[channel.secret]
        channel.close()

    def _url(self, secret: str) -> str:
        host = self._advertise.address if self._advertise else LOOPBACK
        port = self._runner.addresses[0][1]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/checkpoint/{secret}"

    async def _handle(self, request: web.Request) -> web.Response:
        secret = request.match_info["secret"]
        if channel := self._channels.get(secret):
            try:
                if request.method == "GET":
                    wait_s = _wait_s(request.query.get("wait_s", "0"))
                    self._emit(self._core.polled(channel.attempt))
                    await channel.poll(wait_s)
                elif request.method == "POST":
                    await self._take_report(channel, parse_json(await request.read(), Report))
                else:
                    raise web.HTTPMethodNotAllowed(request.method, ["GET", "POST"])
            except InputError as error:
                return _problem(400, str(error))
            except web.HTTPRequestEntityTooLarge:
                return _problem(413, f"the body is over {_MAX_BODY_BYTES} bytes")
            if secret in self._channels:
                return web.json_response(channel.respond())
        if not self.knows_every_run:
            return _problem(503, "the edge is starting: try again")
        return _problem(404, "this is not the checkpoint URL of any live run")

    async def _take_report(self, channel: Channel, report: Report) -> None:
        if report.alive:
            self._core.progressed(channel.attempt)
        if report.step is not None:
            self._core.stepped(channel.attempt, report.step)
        if report.path is not None or report.final:
            channel.saved_path = report.path or channel.saved_path
            self._emit(self._core.saved(channel.attempt, report.path, report.step, report.final))
        if report.final and channel.requested and channel.before_final_answer:
            await channel.before_final_answer()


def _wait_s(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return min(float(text), _MAX_WAIT_S)
    raise InputError(f"expected a number of seconds, zero or more, but got {text!r}", place="wait_s")


def _problem(status: int, detail: str) -> web.Response:
    problem = {"status": status, "detail": detail}
    return web.json_response(problem, status=status, content_type="application/problem+json")
