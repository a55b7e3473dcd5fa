"""The modelled schedulers that the goodput benchmark compares with, on workloads of a few jobs."""

import pytest

from tests.benchmarks.baselines import StrictBackfill, YoungestFirst

either_model = pytest.mark.parametrize("model", [YoungestFirst, StrictBackfill])


def job(name, gpus, at_s=0, runs_s=1000, **habits):
    """The first letter of its name is its tenant."""
    return {"job": {"name": name, "gpus": gpus, "tenant": name[0]}, "at_s": at_s, "runs_s": runs_s, **habits}


def outage(node, from_s, to_s):
    return [
        {"at_s": from_s, "node": node, "health": "down"},
        {"at_s": to_s, "node": node, "health": "healthy"},
    ]


def play(model, jobs, events=(), **nodes):
    """Each job's runs, on clusters of so many nodes."""
    clusters = [{"nodes": [{"names": [f"{name}{at}" for at in range(size)]}]} for name, size in nodes.items()]
    region = {"clusters": clusters, "tenants": [{"name": "a"}, {"name": "b"}, {"name": "w", "weight": 3}]}
    result = model({"region": region, "jobs": jobs, "events": events}).play()
    return {record["name"]: record["runs"] for record in result["jobs"]}


def times(runs):
    return [(run["start_s"], run["end_s"], run["ended_by"]) for run in runs]


def nodes_of(runs):
    return [worker["node"] for worker in runs[-1]["workers"]]


@either_model
def test_small_jobs_fill_the_fullest_node_that_has_room(model):
    runs = play(model, [job("a1", 4), job("a2", 6), job("a3", 2), job("a4", 4)], x=3)
    assert [nodes_of(each) for each in runs.values()] == [["x0"], ["x1"], ["x1"], ["x0"]]


@either_model
def test_a_job_spans_clusters_only_if_none_could_hold_it(model):
    busy = [job("a1", 16), job("a2", 16)]
    assert times(play(model, [*busy, job("a3", 16)], x=3, y=3)["a3"]) == [(1000, 2000, "finished")]
    assert nodes_of(play(model, [job("a1", 32)], x=3, y=3)["a1"]) == ["x0", "x1", "x2", "y0"]


@either_model
def test_a_fault_loses_the_work_since_the_last_timed_save(model):
    saver = job("a1", 8, checkpoint_every_s=300, checkpoint_s=10, restart_s=60)
    runs = play(model, [saver], outage("x0", 700, 900), x=1)
    assert times(runs["a1"]) == [(0, 700, "fault"), (900, 900 + 60 + 400, "finished")]


@either_model
def test_a_job_that_is_not_whole_nodes_is_refused(model):
    with pytest.raises(ValueError, match="a1 asks for 12 GPUs"):
        play(model, [job("a1", 12)], x=2)


def test_the_youngest_is_evicted_though_an_older_job_could_save():
    runs = play(YoungestFirst, [job("a1", 8, checkpoint_s=10), job("a2", 8, 1), job("b1", 8, 500, 100)], x=2)
    assert times(runs["a1"]) == [(0, 1000, "finished")]
    assert times(runs["a2"]) == [(1, 500, "preempted"), (600, 1600, "finished")]


def test_a_victim_that_saves_is_waited_for_and_keeps_its_work():
    saver = job("a2", 8, checkpoint_s=10, restart_s=60)
    runs = play(YoungestFirst, [job("a1", 8), saver, job("b1", 8, 500, 100)], x=2)
    assert times(runs["b1"]) == [(510, 610, "finished")]
    assert times(runs["a2"]) == [(0, 510, "preempted"), (610, 610 + 60 + 500, "finished")]


def test_a_candidate_whose_gpus_are_not_needed_is_spared():
    jobs = [job("a1", 8), job("a2", 8), job("a3", 7), job("a4", 8, 1), job("a5", 1, 2)]
    runs = play(YoungestFirst, [*jobs, job("w1", 8, 500)], x=4)
    assert [name for name, each in runs.items() if len(each) > 1] == ["a4"]


@pytest.mark.parametrize(("name", "start_s"), [("b1", 1000), ("w1", 500)])
def test_eviction_stops_at_equal_weighted_shares(name, start_s):
    jobs = [*(job(f"a{at}", 8) for at in range(4)), job(name, 24, 500)]
    assert play(YoungestFirst, jobs, x=4)[name][0]["start_s"] == start_s


def test_a_spare_node_goes_to_the_job_that_lost_one():
    runs = play(YoungestFirst, [job("a1", 16), job("b1", 16, 1)], outage("x0", 100, 9000), x=3)
    assert times(runs["a1"]) == [(0, 100, "fault"), (100, 1100, "finished")]


@pytest.mark.parametrize(("runs_s", "start_s"), [(900, 200), (901, 2000)])
def test_backfill_takes_reserved_nodes_only_if_its_limit_ends_in_time(runs_s, start_s):
    runs = play(StrictBackfill, [job("a1", 8), job("a2", 16, 100), job("a3", 8, 200, runs_s)], x=2)
    assert runs["a3"][0]["start_s"] == start_s


def test_a_long_job_may_backfill_outside_the_reservation():
    runs = play(StrictBackfill, [job("a1", 16), job("a2", 16, 100), job("a3", 8, 200, 9000)], x=3)
    assert [runs[name][0]["start_s"] for name in ("a2", "a3")] == [1000, 200]


def test_the_tenant_that_has_used_less_goes_first_and_evicts_nobody():
    runs = play(StrictBackfill, [job("a1", 8), job("a2", 8, 100), job("b1", 8, 200)], x=1)
    assert [times(runs[name]) for name in ("a1", "b1", "a2")] == [
        [(at_s, at_s + 1000, "finished")] for at_s in (0, 1000, 2000)
    ]
