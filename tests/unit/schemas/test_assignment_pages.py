"""No page of assignments outgrows a NATS message."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from spanloom_schemas.log.gang import AttemptId, Devices, PlacedPart
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES, unpack
from spanloom_schemas.wire.assignments import Assignments, Gang, Part, Program, Step
from spanloom_schemas.wire.pages import decode_page, encode_pages


def part(job, size_bytes):
    program = Program(env={"NOISE": random.Random(job).randbytes(size_bytes).hex()})
    gang = Gang(job, "default", 1, {}, PlacedPart("a", [0], ["a0"], [0]), [Devices()], program=program)
    return Part(AttemptId(job, 1, 1), Step.HOLD, gang)


@pytest.mark.parametrize(
    ("sizes", "sent"), [([], []), ([200_000] * 12, range(12)), ([9, 1_200_000, 9], [0, 2])]
)
def test_pages_fit_the_limit_and_together_hold_every_part_that_can_be_sent(sizes, sent):
    parts = [part(f"j{index}", size) for index, size in enumerate(sizes)]
    gone = [AttemptId(f"g{index}", 1, 1) for index in range(5)]
    messages = list(encode_pages(Assignments("log", 1, 7, 3, parts, gone), shares=True))
    pages = [decode_page(message) for message in messages]
    assert max(map(len, messages)) <= MAX_MESSAGE_BYTES
    assert [(page.page, page.pages) for page in pages] == [(index, len(pages)) for index in range(len(pages))]
    assert [each for page in pages for each in page.parts] == [parts[index] for index in sent]
    assert [each for page in pages for each in page.gone] == gone


def copies(count, size_bytes):
    first = part("array", size_bytes)
    return [replace(first, attempt=AttemptId(f"array-{index}", 1, 1)) for index in range(count)]


@pytest.mark.parametrize(("count", "most_pages"), [(64, 1), (10_000, 5)])
def test_a_program_that_parts_share_is_sent_and_parsed_once_for_each_page(count, most_pages):
    parts = [part("before", 9), *copies(count, 100_000), part("after", 9)]
    messages = list(encode_pages(Assignments("log", 1, 7, 3, parts), shares=True))
    received = [each for message in messages for each in decode_page(message).parts]
    assert len(messages) <= most_pages
    assert max(len(unpack(message)) for message in messages) <= MAX_MESSAGE_BYTES
    assert received == parts
    assert len({id(each.gang.program) for each in received}) == len(messages) + 2


def test_an_older_edge_reads_what_is_not_shared_and_cannot_misread_what_is():
    assignments = Assignments("log", 1, 7, 3, copies(2, 9))
    (plain,), (shared,) = (encode_pages(assignments, shares=shares) for shares in (False, True))
    assert msgspec.json.decode(plain, type=Assignments) == assignments
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(shared, type=Assignments)
