import itertools
import random

import msgspec
import pytest

from spanloom_gateway.audit import seekable_replay
from spanloom_gateway.audit.reports import state_at
from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.audit.story import moment_of, stories
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.queries.region import region_view
from spanloom_schemas.log.decisions import JobCancelled
from tests.support.log_builder import LogBuilder, batch, inventory_report, submitted


@pytest.fixture
def log(monkeypatch):
    """With bookmarks so close and so few that this short log needs them thinned."""
    for name, value in {"_MIN_EVENTS_APART": 5, "_EVENTS_PER_JOB": 0, "_MAX_BOOKMARKS": 8}.items():
        monkeypatch.setattr(seekable_replay, name, value)
    log = LogBuilder()
    for number in range(40):
        log.decide(submitted(f"j{number}", at_s=10.0 * number + 1))
        log.observe(batch(inventory_report("a", nodes=number + 1), counter=number, at_s=10.0 * number + 4))
        if number % 3 == 2:
            log.decide(JobCancelled(10.0 * number + 7, "admin", f"j{number - 2}"))
    return log


def test_any_order_of_sequences_and_times_gives_what_a_fresh_replay_gives(log):
    replay, chance, export = SeekableReplay(1000), random.Random(7), log.export()
    for _ in range(60):
        if chance.random() < 0.5:
            point = {"sequence": chance.randint(1, len(log.entries))}
            replay.go_to(point["sequence"], lambda after: iter(log.entries[after:]))
        else:
            point = {"time_s": chance.randint(0, 410)}
            replay.go_to_time(point["time_s"], lambda after: iter(log.entries[after:]))
        wanted, state = state_at(export, **point), replay.fold.state
        assert (replay.fold.sequence, region_view(state)) == (wanted.sequence, wanted.region), point
        assert job_page(state, limit=99).jobs == wanted.jobs


def test_a_story_that_passed_through_a_bookmark_is_the_audits(log):
    replay = SeekableReplay(1000)
    for sequence in (len(log.entries), 50, len(log.entries)):
        replay.go_to(sequence, lambda after: iter(log.entries[after:]))
    (story,) = stories(log.export(), "j3")
    assert len(story.moments) == 2
    state = replay.fold.state
    moments = [moment_of(state, state.job("j3"), entry) for entry in replay.stories["j3"]]
    assert msgspec.to_builtins(moments) == msgspec.to_builtins(story.moments)


def test_a_step_back_reads_only_from_the_last_bookmark(log):
    replay, starts = SeekableReplay(1000), []
    for sequence in (90, 89):
        replay.go_to(sequence, lambda after: starts.append(after) or iter(log.entries[after:]))
    assert starts[0] == 0
    assert 80 <= starts[1] <= 89


def test_a_replay_that_is_cut_off_goes_on_from_where_it_was(log):
    def some(after):
        yield from itertools.islice(log.entries[after:], 30)
        raise TimeoutError

    replay = SeekableReplay(1000)
    for reached in (30, 60):
        with pytest.raises(TimeoutError):
            replay.go_to(80, some)
        assert replay.fold.sequence == reached
    replay.go_to(80, some)
    assert replay.fold.chain.head.hash == log.chain.hash_at(80)
