"""What a member and an auditor are told, from a log that the first release wrote."""

import json
from pathlib import Path

import msgspec
import pytest

from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.audit.story import moment_of
from spanloom_gateway.core.queries.explain import plan, why
from spanloom_gateway.core.queries.jobs import job_page, job_record, slice_list
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.visibility import (
    AUDITOR,
    Reader,
    StoredReason,
    visible_events,
    visible_reason,
)
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.fold.replay import Replay, read_whole_log
from spanloom_schemas.log.reasons import Reason
from tests.support.hostile_log import BAIT, play
from tests.support.regions import job

FOLDER = Path(__file__).parents[4] / "compat" / "format-1"
LINES = (FOLDER / "reasons.jsonl").read_bytes().splitlines()
RELEASED_WORDS = json.loads((FOLDER / "reasons.json").read_text())
MEMBER = Reader(("lab",))


@pytest.fixture
def replay():
    replay, entries = SeekableReplay(1000), list(read_whole_log(LINES))
    replay.go_to(len(entries), lambda after: iter(entries[after:]))
    return replay


@pytest.fixture
def state(replay):
    return replay.fold.state


def messages(state, job_id, reader):
    """Returns the job's reason, and then each run's."""
    record = job_record(state, job_id, reader)
    return [reason and reason.message for reason in (record.reason, *(run.reason for run in record.runs))]


def story(replay, job_id, reader):
    state = replay.fold.state
    return [moment_of(state, state.job(job_id), entry, reader).text for entry in replay.stories[job_id]]


def short(text):
    return text.replace(BAIT, "*")


def test_an_auditor_gets_the_words_that_the_release_gave(replay, state):
    for job_id, words in RELEASED_WORDS.items():
        assert messages(state, job_id, AUDITOR) == words["reasons"]
        assert [text for text in story(replay, job_id, AUDITOR) if BAIT in text or "secret" in text] == words[
            "story"
        ]


def test_the_scheduler_still_stores_the_words_that_the_release_stored():
    """`displaced` and `rollout_halted` are matched with the stored words, so a change loses detail."""
    state = play().state
    for job_id, words in RELEASED_WORDS.items():
        assert messages(state, job_id, AUDITOR) == words["reasons"]


def test_a_member_is_shown_nothing_of_the_other_tenant_after_any_event():
    replay, events = Replay(read_whole_log(LINES)), []
    for event in replay.applied():
        state = replay.state
        events.append(event)
        shown = [visible_events(state, [event], MEMBER), job_page(state, MEMBER, limit=100)]
        assert b"secret" not in msgspec.json.encode([*shown, slice_list(state, MEMBER)])
    shown = [visible_events(state, events, MEMBER), region_view(state, MEMBER)]
    shown += [why(state, record.id, MEMBER) for record in job_page(state, MEMBER, limit=100).jobs]
    assert b"secret" not in msgspec.json.encode(shown)
    assert b"secret" in msgspec.json.encode(region_view(state))


def test_a_members_stories_name_only_its_own_jobs(replay, state):
    told = {job.id: story(replay, job.id, MEMBER) for job in state.jobs.values() if job.tenant == "lab"}
    assert not [text for texts in told.values() for text in texts if "secret" in text or "hidden" in text]
    assert "asked to stop (preempted): stopped to make room for another job" in told["stopped"]
    evictions = [short(text) for text in told["claims"] if text.startswith("evicts")]
    assert sorted(evictions) == [
        "evicts another job",
        "evicts job own (own*, of tenant lab, submitted by tester)",
    ]


HALTED = "revision 2 is halted, because {}*-1 was not ready within 0.5 s ({}); revision 1 serves on"


@pytest.mark.parametrize(
    ("job_id", "index", "words"),
    [
        ("stopped", 1, "stopped to make room for another job"),
        ("junior", 1, "stopped to make room for senior*, of tenant lab"),
        ("shrunk", 1, "shrunk from 16 to 8 GPUs to make room for another job"),
        ("yields", 1, "stopped to make room for displaced*, which is ahead in the slice"),
        ("displaced", 1, "slice pen*: stopped to make room for another job"),
        ("drained", 1, "slice yard*: moved off a node that is being drained"),
        ("crashes", 0, HALTED.format("crashes", "in f: failed")),
        ("crashes-1", 0, "its revision did not become ready"),
        ("evicted", 0, HALTED.format("evicted", "stopped to make room for another job")),
        ("claims", 0, "its place is booked, and it starts when own* and the other jobs there have left"),
        ("switched", 0, "will try again after a pause: the fabric driver failed"),
    ],
)
def test_a_member_gets_all_that_is_its_own_from_the_log_or_a_snapshot(state, job_id, index, words):
    for source in (state, restore(save(state))):
        assert short(messages(source, job_id, MEMBER)[index]) == words


@pytest.mark.parametrize(
    ("job_id", "code", "words"),
    [
        ("stopped", "shrunk", "shrunk to make room for another job"),
        ("stopped", "moved_for_floor", "moved to make room for another job"),
        ("stopped", "defragmented", "moved to make room for another job"),
        ("displaced", "displaced", "its slice gave up these GPUs"),
        (
            "crashes",
            "rollout_halted",
            "the new revision is halted, because a replica was not ready in time; revision 1 serves on",
        ),
    ],
)
def test_what_cannot_be_rebuilt_is_left_out(state, job_id, code, words):
    stored = StoredReason(Reason(code, "secret"), back_to=1)
    assert visible_reason(state, state.job(job_id), stored, MEMBER) == Reason(code, words)


def test_a_plan_names_the_members_own_victims_and_counts_the_others():
    core = play()
    core.run("neighbour", 8, "i")
    core.run("secret-neighbour", 8, "j")
    told = [
        plan(core.state, job("new", 8, tenant="lab", job_class="critical", clusters=[cluster]), 2, MEMBER)
        for cluster in "ij"
    ]
    assert [(answer.victims, short(answer.explanation[-1])) for answer in told] == [
        (["neighbour"], "neighbour* would be stopped to make room for new, of tenant lab."),
        (["hidden"], "A job of another tenant would make room for it."),
    ]
