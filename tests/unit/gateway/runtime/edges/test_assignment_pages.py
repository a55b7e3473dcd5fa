"""No page of assignments outgrows a NATS message."""

import random

import msgspec
import pytest

from spanloom_gateway.runtime.edges.assignments import encode_pages
from spanloom_schemas.log.gang import AttemptId, Devices, PlacedPart
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES, unpack
from spanloom_schemas.wire.assignments import Assignments, Gang, Part, Program, Step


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
    messages = encode_pages(Assignments("log", 1, 7, 3, parts, gone))
    pages = [msgspec.json.decode(unpack(message), type=Assignments) for message in messages]
    assert max(map(len, messages)) <= MAX_MESSAGE_BYTES
    assert [(page.page, page.pages) for page in pages] == [(index, len(pages)) for index in range(len(pages))]
    assert [each for page in pages for each in page.parts] == [parts[index] for index in sent]
    assert [each for page in pages for each in page.gone] == gone
