"""Turns assignments into messages that NATS takes, and back.

An array's copies and a service's replicas all run one program, which can be far larger than the rest of a
part. So a page holds such a program once, and the edge parses it once.
"""

import logging
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES, pack, unpack
from spanloom_schemas.values import Message
from spanloom_schemas.wire.assignments import Assignments, Part, Program

SHARING_FORMAT = 2  # the first whose edges read shared programs

_NUMBER_BYTES = 16  # room for a comma, and for a part's index or a page's number

_logger = logging.getLogger(__name__)


class _Shared(Message, frozen=True):
    program: Program
    parts: list[int]  # the indices of those that run it


class _SharingPage(Message, frozen=True):
    """The assignments are nested, so an older edge skips the page and runs no part without its program."""

    programs: tuple[_Shared, ...] = ()
    assignments: Assignments | None = None


def encode_pages(assignments: Assignments, *, shares: bool) -> Iterator[bytes]:
    """Yields one message, or numbered pages if the assignments are too large for one."""
    if len(whole := _encode(assignments, shares)) <= MAX_MESSAGE_BYTES:
        yield pack(whole)
        return
    del whole
    pages = _split(assignments, shares)
    for index, page in enumerate(pages):
        yield pack(_encode(replace(page, page=index, pages=len(pages)), shares))


def decode_page(message: bytes) -> Assignments:
    """Returns a page with each part's program in place. Raises ValueError or zlib.error if it is damaged."""
    json = unpack(message)
    page = msgspec.json.decode(json, type=_SharingPage)
    if page.assignments is None:
        return msgspec.json.decode(json, type=Assignments)
    parts = page.assignments.parts
    for shared in page.programs:
        for at in shared.parts:
            if not 0 <= at < len(parts):
                raise ValueError(f"a program is for part {at}, but there are {len(parts)}")
            parts[at] = _with_program(parts[at], shared.program)
    return page.assignments


def _encode(page: Assignments, shares: bool) -> bytes:
    users: dict[int, _Shared] = {}
    for at, part in enumerate(page.parts if shares else ()):
        if program := part.gang.program:
            users.setdefault(id(program), _Shared(program, [])).parts.append(at)
    if not (programs := tuple(shared for shared in users.values() if len(shared.parts) > 1)):
        return msgspec.json.encode(page)
    parts = page.parts.copy()
    for at in (at for shared in programs for at in shared.parts):
        parts[at] = _with_program(parts[at], None)
    return msgspec.json.encode(_SharingPage(programs, replace(page, parts=parts)))


def _split(assignments: Assignments, shares: bool) -> list[Assignments]:
    """Fills pages in order. Each fits before it is compressed, or else has one part and fits after."""
    empty = _emptied(assignments)
    room = MAX_MESSAGE_BYTES - _size(_SharingPage((), empty)) - 4 * _NUMBER_BYTES
    pages, used, programs = [_emptied(empty)], 0, set[int]()
    items: list[Part | AttemptId] = [*assignments.parts, *assignments.gone]
    for item in items:
        program = item.gang.program if shares and isinstance(item, Part) else None
        is_shared = program is not None and id(program) in programs
        size = _size(_with_program(item, None) if is_shared and isinstance(item, Part) else item)
        if used and used + size > room:
            pages.append(_emptied(empty))
            used, programs, size = 0, set(), _size(item)
        if not isinstance(item, Part):
            pages[-1].gone.append(item)
        elif size <= room or len(pack(msgspec.json.encode(item))) <= room:
            pages[-1].parts.append(item)
            programs.add(id(program))
        else:
            # Leave it out and let its hold time out, or it would block the cluster's other assignments.
            _logger.error("job %s is too large to describe to an edge", item.attempt.job)
            continue
        used += size
    # One that fits no page goes unanswered, as its hold would.
    to_vet = (part for part in assignments.to_vet if len(pack(msgspec.json.encode(part))) <= room)
    return pages + [replace(empty, to_vet=[part]) for part in to_vet]


def _emptied(assignments: Assignments) -> Assignments:
    return replace(assignments, parts=[], gone=[], to_vet=[])


def _size(value: object) -> int:
    return len(msgspec.json.encode(value)) + _NUMBER_BYTES


def _with_program(part: Part, program: Program | None) -> Part:
    return replace(part, gang=replace(part.gang, program=program))
