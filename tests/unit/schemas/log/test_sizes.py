"""Nothing that the gateway sends outgrows a NATS message."""

import random

import msgspec
import pytest

from spanloom_gateway.runtime.edges.assignments import encode_pages
from spanloom_gateway.runtime.leader.draft import Draft, TooLargeError, inseparable
from spanloom_schemas.log.decisions import GangPlaced, GangStopped, JobChanged, JobFailed
from spanloom_schemas.log.gang import AttemptId, Devices, PlacedPart, Placement
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES, unpack
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.wire.assignments import Assignments, Gang, Part, Program, Step
from tests.support.log_builder import submitted


def placed(job):
    return GangPlaced(0.0, AttemptId(job, 1, 1), Placement("H100", [], []))


def stopped(job, by=None):
    return GangStopped(0.0, AttemptId(job, 1, 1), "preempted" if by else "failed", preempted_by=by)


def part(job, size_bytes):
    program = Program(env={"NOISE": random.Random(job).randbytes(size_bytes).hex()})
    gang = Gang(job, "default", 1, {}, PlacedPart("a", [0], ["a0"], [0]), [Devices()], program=program)
    return Part(AttemptId(job, 1, 1), Step.HOLD, gang)


def test_a_round_is_never_cut_between_victims_and_their_placement_or_inside_a_step():
    groups = [
        [stopped("f"), JobFailed(0.0, "f", Reason("exit", ""))],
        [placed("a")],
        [stopped("v", by="b"), stopped("w", by="b"), placed("b")],
        [placed("c")],
    ]
    assert list(inseparable([event for group in groups for event in group])) == groups


def test_a_full_draft_leaves_the_rest_for_the_next_record():
    draft = Draft(lambda events: True)
    taken = [draft.add([submitted(name, env={"X": "x" * 400_000})], {}) for name in "abc"]
    assert taken == [True, True, False]
    assert [event.job for event in draft.events] == ["a", "b"]


def test_what_fits_only_when_compressed_gets_a_record_to_itself():
    large = [submitted("a", env={"X": "x" * 2_000_000})]
    draft = Draft(lambda events: True)
    assert (draft.add(large, {}), draft.add([placed("b")], {})) == (True, False)
    with pytest.raises(TooLargeError):
        Draft(lambda events: False).add(large, {})


def test_an_event_that_could_not_be_read_back_is_never_taken():
    draft = Draft(lambda events: True)
    with pytest.raises(msgspec.ValidationError):
        draft.add([JobChanged(float("inf"), "admin", "j")], {})
    assert draft.events == []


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
