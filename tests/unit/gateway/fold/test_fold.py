import pytest

from spanloom_gateway.audit.reports import state_at
from spanloom_gateway.fold.fold import Fold
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.chain import BrokenLogError
from spanloom_schemas.log.decisions import JobCancelled
from tests.support.log_builder import LogBuilder, batch, inventory_report, submitted

REPORT = batch(inventory_report("a"))


def folded(log):
    fold = Fold()
    for entry in log.entries:
        fold.apply(entry)
    return fold


def gpus(state):
    return sum(pool.gpus for cluster in state.region.clusters for pool in cluster.pools)


@pytest.mark.parametrize(
    ("data", "cluster"),
    [
        (b"", "a"),
        (b"[]", "a"),
        (REPORT[:-1], "a"),
        (REPORT.replace(b"reported.v1", b"reported.v9"), "a"),
        (REPORT.replace(b'"format":', b'"format":9'), "a"),
        (b'{"x":"\xff",' + REPORT[1:], "a"),
        (b'{"x":' + b"[" * 100_000, "a"),
        (REPORT, "b"),
        (REPORT, "a.b"),
    ],
    ids=["empty", "list", "cut", "tag", "format", "not UTF-8", "deep", "other cluster", "no cluster"],
)
def test_a_malformed_observation_is_set_aside_but_stays_in_the_chain(data, cluster):
    log = LogBuilder()
    log.observe(data, cluster)
    log.decide(submitted("j"))
    fold = folded(log)
    assert (list(fold.set_aside.latest), list(fold.state.clusters), list(fold.state.jobs)) == ([2], [], ["j"])
    assert state_at(log.export()).set_aside == [2]


def test_a_batch_counts_once_however_late_it_is_repeated():
    log = LogBuilder()
    log.observe(batch(inventory_report("a", nodes=1), counter=1))
    log.observe(batch(inventory_report("a", nodes=2), counter=2))
    log.observe(batch(inventory_report("a", nodes=1), counter=1))
    assert (list(folded(log).repeated.latest), gpus(state_at(log.export()))) == ([4], 16)
    log.observe(batch(inventory_report("a", nodes=3), counter=1, session="restarted"))
    assert gpus(state_at(log.export())) == 24


@pytest.fixture
def story():
    log = LogBuilder()
    log.decide(submitted("j", at_s=10.0, command=("hush",)))
    log.observe(batch(inventory_report("a"), at_s=15.0))
    log.decide(JobCancelled(20.0, "admin", "j"))
    return log


@pytest.mark.parametrize(
    ("point", "sequence", "states"),
    [
        ({}, 4, ["cancelled"]),
        ({"sequence": 0}, 0, []),
        ({"sequence": 2}, 2, ["queued"]),
        ({"time_s": 9}, 1, []),
        ({"time_s": 10}, 2, ["queued"]),
        ({"time_s": 19}, 3, ["queued"]),
        ({"time_s": 99}, 4, ["cancelled"]),
    ],
)
def test_replay_stops_at_the_point_asked_for(story, point, sequence, states):
    state = state_at(story.export(), **point)
    assert (state.sequence, [job.state for job in state.jobs]) == (sequence, states)
    assert state.hash == story.chain.hash_at(sequence)


def test_an_edge_whose_clock_runs_ahead_does_not_end_a_replay_early():
    log = LogBuilder()
    log.observe(batch(inventory_report("a"), at_s=1e9))
    log.decide(submitted("j", at_s=10.0))
    assert state_at(log.export(), time_s=11).sequence == 3


def test_a_redacted_export_replays_to_the_same_state(story):
    assert state_at(story.export(redact=True)) == state_at(story.export())


def test_replay_verifies_as_it_goes(story):
    with pytest.raises(BrokenLogError, match="record 4"):
        state_at(story.export()[:-1])


def test_replay_says_when_the_export_lacks_what_it_needs(story):
    with pytest.raises(InputError, match="without --since"):
        state_at(story.export(since=1))
    with pytest.raises(InputError, match="ends at record 4"):
        state_at(story.export(), sequence=5)
