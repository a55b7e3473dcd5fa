"""Fetches a source's bytes from a URL, a command or a file, with limits on time and size."""

import asyncio
import contextlib
import os
import signal
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import aiohttp

from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.spec.telemetry import Prometheus, Telemetry
from spanloom_schemas.wire.monitor import ReadFailure

_CHUNK_BYTES = 256 * 1024
_MAX_ERROR_BYTES = 300
_KILL_WAIT_S = 1


class ReadError(Exception):
    def __init__(self, kind: ReadFailure, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


class Fetcher:
    def __init__(self, http: aiohttp.ClientSession, telemetry: Telemetry) -> None:
        self._http, self._telemetry = http, telemetry
        self._max_bytes = int(telemetry.most_mib * 2**20)

    async def url(self, url: str) -> bytes:
        return await self._get(url, {}, {"Accept": "text/plain"})

    async def query(self, prometheus: Prometheus, query: str) -> bytes:
        headers = {}
        if prometheus.token_file:
            token = (await self.file(prometheus.token_file)).decode(errors="replace").strip()
            headers["Authorization"] = f"Bearer {token}"
        return await self._get(f"{prometheus.url.rstrip('/')}/api/v1/query", {"query": query}, headers)

    async def command(self, arguments: Sequence[str]) -> tuple[bytes, int]:
        """Returns the command's output and its exit status."""
        with self._as_read_errors():
            process = await asyncio.create_subprocess_exec(
                *arguments,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                start_new_session=True,
            )
            assert process.stdout is not None
            try:
                async with asyncio.timeout(self._telemetry.timeout_s):
                    return await self._read(process.stdout), await process.wait()
            except BaseException:
                await _kill(process)
                raise

    async def file(self, path: str, max_age_s: float | None = None) -> bytes:
        with self._as_read_errors():
            async with asyncio.timeout(self._telemetry.timeout_s):
                return await asyncio.to_thread(self._read_file, Path(path), max_age_s)

    async def _get(self, url: str, query: Mapping[str, str], headers: Mapping[str, str]) -> bytes:
        with self._as_read_errors():
            async with (
                asyncio.timeout(self._telemetry.timeout_s),
                self._http.get(url, params=query, headers=headers, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    body = (await response.content.read(_MAX_ERROR_BYTES)).decode(errors="replace")
                    raise ReadError("unreachable", f"HTTP {response.status} {body}".strip())
                return await self._read(response.content)

    async def _read(self, stream: asyncio.StreamReader | aiohttp.StreamReader) -> bytes:
        data = bytearray()
        while chunk := await stream.read(_CHUNK_BYTES):
            data += chunk
            self._check_size(len(data))
        return bytes(data)

    def _read_file(self, path: Path, max_age_s: float | None) -> bytes:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or /dev/kmsg would block its thread for ever
            raise ReadError("unreachable", f"{path} is not a plain file; read it with a command")
        if max_age_s is not None and time.time() - status.st_mtime > max_age_s:
            raise ReadError("empty", f"{path} has not been written for {max_age_s:g} s; check what writes it")
        with path.open("rb") as file:
            data = file.read(min(status.st_size + _CHUNK_BYTES, self._max_bytes + 1))
        self._check_size(len(data))
        return data

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise ReadError(
                "huge",
                f"the answer is over {self._telemetry.most_mib:g} MiB; ask for less, or raise `most_mib`",
            )

    @contextlib.contextmanager
    def _as_read_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise ReadError(
                "slow",
                f"no whole answer in {self._telemetry.timeout_s:g} s; check the source, or raise `timeout_s`",
            ) from None
        except aiohttp.ClientPayloadError:
            raise ReadError("malformed", "the answer is cut short") from None
        except aiohttp.InvalidURL:  # its message would show the password
            raise ReadError("unreachable", "the URL is not valid") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ReadError("unreachable", str(error) or type(error).__name__) from None


async def _kill(process: asyncio.subprocess.Process) -> None:
    """Kills a process group. The wait is short, as a process stuck in a broken driver may never exit."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    await wait_up_to(_KILL_WAIT_S, process.communicate())
