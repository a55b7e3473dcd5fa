"""The process in which a gateway's log is replayed. It ends when its standard input does.

It and its gateway take turns, each sending one pickle: an `Errand` is answered with `Wanted` as often as
entries are needed, and at last with what the question gave, or the reason why it was refused.
"""

import pickle
import signal
import struct
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.core.commands import RefusedError
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.records import Entry

LENGTH = struct.Struct("!Q")


class Errand(Struct, frozen=True):
    question: Callable[[SeekableReplay], object]
    through: int  # the sequence to go to, or not to pass
    time_s: float | None


class Wanted(Struct, frozen=True):
    """Answered with entries, or with none if the errand has had its time."""

    after: int


class Refusal(Struct, frozen=True):
    reason: Reason


class Fault(Struct, frozen=True):
    traceback: str


class OutOfTime(Struct, frozen=True):
    reached: int


class _OutOfTimeError(Exception):
    pass


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def _send(message: object) -> None:
    sys.stdout.buffer.write(frame(message))
    sys.stdout.buffer.flush()


def _receive() -> Any:
    if not (heading := sys.stdin.buffer.read(LENGTH.size)):
        sys.exit()
    return pickle.loads(sys.stdin.buffer.read(*LENGTH.unpack(heading)))


def _carry_out(chronicle: SeekableReplay, errand: Errand) -> object:
    def entries_after(after: int) -> Iterator[Entry]:
        while after < errand.through:
            _send(Wanted(after))
            if not (entries := _receive()):
                raise _OutOfTimeError
            yield from entries[: errand.through - after]
            after = entries[-1].sequence

    try:
        if errand.time_s is None:
            chronicle.go_to(errand.through, entries_after)
        else:
            chronicle.go_to_time(errand.time_s, entries_after)
    except _OutOfTimeError:
        return OutOfTime(chronicle.fold.sequence)
    try:
        return errand.question(chronicle)
    except RefusedError as error:
        return Refusal(error.reason)
    except Exception:  # one question's fault must not cost everyone the bookmarks
        return Fault(traceback.format_exc())


def serve(max_finished_jobs: int) -> None:
    # Ctrl-C reaches the whole group, and a gateway that has died leaves a broken pipe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    chronicle = SeekableReplay(max_finished_jobs)
    while True:
        _send(_carry_out(chronicle, _receive()))
