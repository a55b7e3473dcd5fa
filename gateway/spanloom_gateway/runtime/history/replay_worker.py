"""The process that replays a gateway's log. It exits when its connection to the gateway closes.

The two take turns on that connection. The gateway sends a `Query`. The worker sends `NeedEntries` as often
as it needs more of the log, and then the query's result, a `Refusal`, or an error for the gateway to raise.
"""

import contextlib
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from msgspec import Struct

from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.records import Entry


class Query(Struct, frozen=True):
    question: Callable[[SeekableReplay], object]
    through: int  # the sequence to seek to, or with `time_s`, not to pass
    time_s: float | None


class NeedEntries(Struct, frozen=True):
    """Asks for the entries after a sequence. An empty reply means that the query is out of time."""

    after: int


class Refusal(Struct, frozen=True):
    reason: Reason


def serve(max_finished_jobs: int) -> None:
    """Answers queries on the socket that is this process's standard input."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the whole process group
    gateway, replay = Connection(sys.stdin.fileno()), SeekableReplay(max_finished_jobs)
    with contextlib.suppress(EOFError, OSError):
        while True:
            gateway.send(_answer(gateway, replay, gateway.recv()))


def _answer(gateway: Connection, replay: SeekableReplay, query: Query) -> object:
    def entries_after(after: int) -> Iterator[Entry]:
        while after < query.through:
            gateway.send(NeedEntries(after))
            if not (entries := gateway.recv()):
                raise TimeoutError
            yield from entries[: query.through - after]
            after = entries[-1].sequence

    try:
        if query.time_s is None:
            replay.go_to(query.through, entries_after)
        else:
            replay.go_to_time(query.time_s, entries_after)
    except TimeoutError:
        reached = replay.fold.sequence
        return UnavailableError(f"replay has reached record {reached:,} of {query.through:,}; ask again")
    try:
        return query.question(replay)
    except RefusedError as error:
        return Refusal(error.reason)
    except Exception:  # the worker survives, so that later queries keep its bookmarks
        return RuntimeError(f"in the process that replays the log:\n{traceback.format_exc()}")
