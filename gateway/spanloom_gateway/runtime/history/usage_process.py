"""Counts usage in a process of its own, since that takes a replay of the whole log."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from subprocess import PIPE

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from spanloom_gateway.audit.breakdown import breakdown
from spanloom_gateway.audit.usage import usage
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.api.usage import UsageKey, UsageTable


class Question(Struct, frozen=True):
    keys: tuple[UsageKey, ...]
    from_s: float
    to_s: float  # which has passed


async def count_usage(question: Question, export: AsyncIterator[bytes]) -> bytes:
    """Returns a `UsageTable` as JSON. The process ends if the caller is cancelled."""
    arguments = ("-P", "-m", __name__, msgspec.json.encode(question))
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdin=PIPE, stdout=PIPE)
    assert process.stdin is not None
    try:
        with contextlib.suppress(ConnectionError):  # its exit status tells
            async for lines in export:
                process.stdin.write(lines)
                await process.stdin.drain()
        process.stdin.close()
        answer, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise UnavailableError(f"the process that counts usage ended with status {process.returncode}")
    return answer


def _answer(question: Question) -> UsageTable:
    lines, window = sys.stdin.buffer, (question.from_s, question.to_s, question.to_s)
    if question.keys:
        return UsageTable(breakdown(lines, question.keys, *window).records(), question.to_s)
    return UsageTable([asdict(row) for row in usage(lines, *window).rows], question.to_s)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_answer(msgspec.json.decode(sys.argv[1], type=Question))))
