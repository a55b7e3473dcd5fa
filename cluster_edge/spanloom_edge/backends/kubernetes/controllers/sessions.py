"""Runs a session's command in a worker's container, through the API server's `exec` WebSocket."""

import asyncio
import contextlib
from collections.abc import Sequence

import aiohttp
import msgspec

from spanloom_edge.backends.kubernetes.cache import WorkerPod
from spanloom_edge.backends.kubernetes.client.api import Api, ApiError, Status, as_api_errors
from spanloom_edge.runtime.sessions import SHELL, STDERR, STDOUT, Session, SessionError
from spanloom_schemas.wire.sessions import Terminal

_PROTOCOL = "v5.channel.k8s.io"  # the first in which input can be closed
_STDIN, _STATUS, _RESIZE, _CLOSE = 0, 3, 4, 255  # each message begins with its channel
_SWEEP_S = 3
# A container's runtime leaves a command running when its connection closes. So its processes carry a mark.
_MARK = 'export SPANLOOM_SESSION="$1"; [ -z "$2" ] || export TERM="$2"; shift 2; exec "$@"'
_SWEEP = (
    'for file in $(grep -l "SPANLOOM_SESSION=$1" /proc/[0-9]*/environ); do '
    "pid=${file#/proc/}; kill -KILL ${pid%/environ}; done"
)


class _Ending(Status, frozen=True):
    status: str = ""


async def run_session(api: Api, worker: WorkerPod | None, session: Session) -> int:
    if worker is None:
        raise SessionError("the worker's pod has gone; `spanloom show` says why")
    terminal = session.spec.terminal
    marked = (_MARK, "sh", session.id, terminal.kind if terminal else "", *(session.spec.command or SHELL))
    try:
        socket = await _connect(api, worker, marked, stdin=True, tty=bool(terminal), stderr=not terminal)
    except ApiError as error:
        raise SessionError(f"cannot enter the worker's pod: {error}") from None
    senders = [asyncio.create_task(_feed(socket, session))]
    senders += [asyncio.create_task(_resize(socket, session, terminal))] if terminal else []
    try:
        return await _relay(socket, session)
    finally:
        for sender in senders:
            sender.cancel()
        await asyncio.gather(*senders, _sweep(api, worker, session), socket.close(), return_exceptions=True)


async def _connect(
    api: Api, worker: WorkerPod, script: Sequence[str], **streams: bool
) -> aiohttp.ClientWebSocketResponse:
    metadata = worker.pod.metadata
    query = [("container", worker.identity.container), ("stdout", "true")]
    query += [(name, "true") for name, is_wanted in streams.items() if is_wanted]
    query += [("command", word) for word in ("sh", "-c", *script)]
    path = f"/api/v1/namespaces/{metadata.namespace}/pods/{metadata.name}/exec"
    return await api.lasting.socket(path, query, _PROTOCOL)


async def _relay(socket: aiohttp.ClientWebSocketResponse, session: Session) -> int:
    async for message in socket:
        if message.type is not aiohttp.WSMsgType.BINARY or len(message.data) < 2:
            continue
        channel, data = message.data[0], message.data[1:]
        if channel in (STDOUT, STDERR):
            await session.print(channel, data)
        elif channel == _STATUS:
            return _exit_code(data)
    raise SessionError("the connection to the worker's pod was lost; try again")


def _exit_code(data: bytes) -> int:
    try:
        ending = msgspec.json.decode(data, type=_Ending)
    except msgspec.DecodeError:
        ending = _Ending(message=data.decode(errors="replace"))
    if ending.status == "Success":
        return 0
    for cause in ending.details.causes:
        if cause.reason == "ExitCode" and cause.message.isdecimal():
            return int(cause.message)
    raise SessionError(f"cannot run it in the worker's pod: {ending.message}")


async def _feed(socket: aiohttp.ClientWebSocketResponse, session: Session) -> None:
    while (data := await session.input.get()) is not None:
        await socket.send_bytes(bytes([_STDIN]) + data)
    await socket.send_bytes(bytes([_CLOSE, _STDIN]))


async def _resize(socket: aiohttp.ClientWebSocketResponse, session: Session, size: Terminal) -> None:
    while True:
        await socket.send_bytes(
            bytes([_RESIZE]) + msgspec.json.encode({"Width": size.columns, "Height": size.rows})
        )
        size = await session.sizes.get()


async def _sweep(api: Api, worker: WorkerPod, session: Session) -> None:
    """Kills what is left of the session. Whatever this misses goes with the pod."""
    with contextlib.suppress(ApiError, TimeoutError), as_api_errors():
        async with (
            asyncio.timeout(_SWEEP_S),
            await _connect(api, worker, (_SWEEP, "sh", session.id)) as socket,
        ):
            async for _ in socket:
                pass
