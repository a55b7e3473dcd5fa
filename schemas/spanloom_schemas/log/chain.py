"""The hash chain over a log's entries, and the checks that a record must pass to join it."""

import hashlib
import zlib
from collections import deque
from collections.abc import Iterable

import msgspec

from spanloom_schemas.log.records import (
    Body,
    Entry,
    Hash,
    Record,
    decode_full_body,
    decode_record,
    record_hash,
)

_HASH_BYTES = 32
_REMEMBERED = 4096  # far more than edges append between a writer's reading and its record


class BrokenLogError(Exception):
    """The log cannot be trusted, or cannot be understood, from this entry on."""

    def __init__(self, sequence: int, cause: str) -> None:
        super().__init__(f"record {sequence}: {cause}")
        self.sequence = sequence


class Head(msgspec.Struct, frozen=True):
    """A position in a log. Its hash covers every entry up to and including that sequence."""

    sequence: int
    hash: Hash


ORIGIN = Head(0, "00" * _HASH_BYTES)


class Chain:
    """Verifies entries in order. It keeps the latest running hashes, which later records refer to."""

    def __init__(self, head: Head = ORIGIN, earlier: Iterable[str] = ()) -> None:
        self.sequence = head.sequence
        self.hashes = deque([*earlier, head.hash], _REMEMBERED)

    @property
    def head(self) -> Head:
        return Head(self.sequence, self.hashes[-1])

    def remembers(self, sequence: int) -> bool:
        return 0 <= self.sequence - sequence < len(self.hashes)

    def hash_at(self, sequence: int) -> str:
        """Returns the running hash at a sequence for which `remembers` is true."""
        return self.hashes[sequence - self.sequence - 1]

    def extend(self, entry: Entry) -> tuple[Record, Body] | None:
        """Verifies and appends the next entry. Returns its record and body, if it holds decisions."""
        decided = self.verify(entry)
        self.append(entry, decided[0] if decided else None)
        return decided

    def verify(self, entry: Entry) -> tuple[Record, Body] | None:
        """Does the first half of `extend`, which changes nothing."""
        expected = self.sequence + 1
        if entry.sequence != expected:
            raise BrokenLogError(expected, f"it is missing, and record {entry.sequence} is in its place")
        return self._check(entry) if entry.holds_decisions else None

    def append(self, entry: Entry, record: Record | None) -> None:
        """Appends the entry that was last verified, with the record that it holds."""
        public = f"{record.hash}\n".encode() + record.body if record else entry.data
        heading = f"entry {self.hashes[-1]} {entry.sequence} {entry.subject}\n"
        self.hashes.append(hashlib.sha256(heading.encode() + public).hexdigest())
        self.sequence = entry.sequence

    def _check(self, entry: Entry) -> tuple[Record, Body]:
        try:
            record = decode_record(entry.data)
            body = decode_full_body(record)
        except (ValueError, msgspec.DecodeError, RecursionError, zlib.error) as error:
            raise BrokenLogError(entry.sequence, str(error)) from None
        if not 0 <= body.read < entry.sequence:
            raise BrokenLogError(entry.sequence, f"its writer cannot have read up to record {body.read}")
        # Further back there is no hash to check against, but the running hash still covers the record.
        back = entry.sequence - body.read
        if back <= len(self.hashes) and record.hash != record_hash(self.hashes[-back], record.body):
            raise BrokenLogError(
                entry.sequence, "its hash is wrong: it, or a record that its writer had read, was changed"
            )
        return record, body


class Tip(msgspec.Struct, frozen=True):
    """The last two heads of a chain, with which one entry shows whether a stream holds the same log."""

    previous: Head
    head: Head

    def matches_entry(self, entry: Entry) -> bool:
        """Returns whether the entry leads from `previous` to `head`."""
        chain = Chain(self.previous)
        try:
            chain.extend(entry)
        except BrokenLogError:
            return False
        return chain.head == self.head
