"""Writes, reads and checks exports of the log: one entry a line, each with its running hash."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, field
from msgspec.structs import replace

from spanloom_schemas.errors import InputError
from spanloom_schemas.log.chain import ORIGIN, BrokenLogError, Chain, Head
from spanloom_schemas.log.records import Entry, Hash, Record, decode_batch, decode_record
from spanloom_schemas.values import Document, PositiveCount

_ABSENT = Raw()
_ONE_LINE_OBJECT = re.compile(rb"\{[^\r\n]*\}")
_LINE_START = b'{"sequence":'


class Extent(Document, frozen=True):
    """The range that an export claims to hold, so that lines dropped from either end are detected."""

    previous: Hash  # the running hash before the first line
    through: PositiveCount  # the sequence of the last line


class Line(Document, frozen=True):
    """One line of an export. Unknown keys are refused, because no hash would cover them."""

    sequence: PositiveCount
    subject: Annotated[str, Meta(pattern=r"^[^\n]+\Z")]
    chain: Hash
    export: Extent | None = None  # on the first line
    hash: Hash | None = None  # of a record of decisions
    body: Raw = _ABSENT
    private: dict[str, Raw] = field(default_factory=dict)
    base64: bytes | None = None  # in place of a body that cannot be embedded as it is

    def __post_init__(self) -> None:
        if bool(self.body) == (self.base64 is not None):
            raise ValueError("it needs one of `body` and `base64`")
        if (self.private and not self.hash) or (self.hash and not self.body):
            raise ValueError("it has only part of a record of decisions")

    @property
    def entry(self) -> Entry:
        if self.hash:
            data = msgspec.json.encode(Record(self.hash, self.body, self.private))
        else:
            data = bytes(self.body) if self.base64 is None else self.base64
        return Entry(self.sequence, self.subject, data)


_decoder = msgspec.json.Decoder(Line)


def write_line(entry: Entry, chain_hash: str, extent: Extent | None, *, redact: bool) -> bytes:
    """Returns the entry as a line of an export. `redact` leaves out its private fields."""
    place = (entry.sequence, entry.subject, chain_hash, extent)
    if entry.holds_decisions:
        record = decode_record(entry.data)
        line = Line(*place, hash=record.hash, body=record.body, private=record.private)
    elif _can_be_embedded(entry):
        line = Line(*place, body=Raw(entry.data))
    else:
        line = Line(*place, base64=entry.data)
    return msgspec.json.encode(replace(line, private={}) if redact else line) + b"\n"


def _can_be_embedded(entry: Entry) -> bool:
    try:
        decode_batch(entry)
    except ValueError:
        return False
    return _ONE_LINE_OBJECT.fullmatch(entry.data) is not None


def read_lines(texts: Iterable[bytes]) -> Iterator[Line]:
    """Parses an export. Raises BrokenLogError if it is damaged, and InputError if it is no export."""
    stripped = (text.removeprefix(b"\xef\xbb\xbf").strip() for text in texts)
    numbered = ((number, text) for number, text in enumerate(stripped, start=1) if text)
    last = 0
    for number, text in numbered:
        try:
            line = _decoder.decode(text)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            if last or text.startswith(_LINE_START) or any(t.startswith(_LINE_START) for _, t in numbered):
                raise BrokenLogError(last + 1, f"line {number} cannot be read: {error}") from None
            raise InputError(
                "this is not what `spanloom audit export` writes", place=f"line {number}"
            ) from None
        last = line.sequence
        yield line
    if not last:
        raise InputError("the export is empty, so it proves nothing")


def open_export(texts: Iterable[bytes], noted: Head | None = None) -> tuple[Chain, Iterator[Entry]]:
    """Returns an export's hash chain, and an iterator that checks each entry and extends the chain.

    Whoever can rewrite a file can recompute its hashes. To detect that, pass as `noted` a head that was
    recorded elsewhere: the export must pass through it.
    """
    lines = read_lines(texts)
    first = next(lines)
    if not first.export:
        raise BrokenLogError(first.sequence, "the export does not begin here: its first line is missing")
    start = ORIGIN if first.sequence == 1 else Head(first.sequence - 1, first.export.previous)
    chain = Chain(start)
    entries = _checked_entries(itertools.chain([first], lines), chain)
    return chain, _passing_through(noted, chain, entries) if noted else entries


def _checked_entries(lines: Iterator[Line], chain: Chain) -> Iterator[Entry]:
    through = chain.head.sequence
    for line in lines:
        previous, entry = chain.head, line.entry
        chain.extend(entry)
        # In concatenated exports, each states its own extent.
        if line.export and previous.sequence == through and line.export.previous == previous.hash:
            through = line.export.through
        elif line.export:
            raise BrokenLogError(line.sequence, "it does not follow from the record before it")
        if line.chain != chain.head.hash or bool(line.hash) != entry.holds_decisions:
            raise BrokenLogError(line.sequence, "it was changed, for it does not give its running hash")
        if line.sequence > through:
            raise BrokenLogError(line.sequence, f"it lies past the export's end, record {through}")
        yield entry
    if chain.head.sequence < through:
        raise BrokenLogError(chain.head.sequence + 1, f"it is missing: the export ran to record {through}")


def _passing_through(noted: Head, chain: Chain, entries: Iterator[Entry]) -> Iterator[Entry]:
    if noted.sequence < chain.sequence:
        raise InputError(f"the export begins after record {noted.sequence}, whose hash was noted")
    _check_noted(noted, chain)
    for entry in entries:
        _check_noted(noted, chain)
        yield entry
    if noted.sequence > chain.sequence:
        raise BrokenLogError(chain.sequence + 1, f"it is missing: record {noted.sequence} was noted")


def _check_noted(noted: Head, chain: Chain) -> None:
    if noted.sequence == chain.sequence and noted != chain.head:
        raise BrokenLogError(noted.sequence, "it, or a record before it, changed since its hash was noted")
