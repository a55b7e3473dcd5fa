"""What a scenario's keys mean, played through the real cores."""

from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent
from spanloom_sim.simulate import plan_offline, simulate
from tests.benchmarks.churn import churn
from tests.support.regions import entry, job, region

ONE_NODE = region(a=[1])


def play(where, *entries, events=(), until_s=1000):
    return {record.name: record for record in simulate(Scenario(where, until_s, entries, events)).jobs}


def spans(record):
    return [(run.start_s, run.end_s, run.ended_by) for run in record.runs]


def health(at_s, node, verdict):
    return ScenarioEvent(at_s, node=node, cluster=node[0], health=verdict)


def test_everything_at_one_instant_arrives_before_the_scheduler_runs():
    jobs = play(ONE_NODE, entry("low", 8, runs_s=10), entry("high", 8, runs_s=0.5, priority=1))
    assert spans(jobs["high"]) + spans(jobs["low"]) == [(0, 0.5, "finished"), (0.5, 10.5, "finished")]


def test_the_result_is_as_of_the_end_of_the_scenario():
    entries = entry("endless", 8), entry("waits", 8), entry("huge", 16), entry("late", 1, at_s=1001)
    assert [(each.state, each.reason and each.reason.code) for each in play(ONE_NODE, *entries).values()] == [
        ("running", None),
        ("queued", "no_room"),
        ("rejected", "too_large"),
        ("queued", "not_submitted"),
    ]


def test_a_cancel_ends_a_run_at_once_and_a_late_one_does_nothing():
    cancels = ScenarioEvent(50, cancel="first"), ScenarioEvent(500, cancel="second")
    jobs = play(ONE_NODE, entry("first", 8), entry("second", 8, runs_s=10), events=cancels)
    assert spans(jobs["first"]) + spans(jobs["second"]) == [(0, 50, "cancelled"), (50, 60, "finished")]


def test_a_job_hit_by_a_fault_starts_over_ahead_of_younger_jobs():
    events = health(30, "a0-0", "down"), health(40, "a0-0", "healthy")
    jobs = play(ONE_NODE, entry("old", 8, runs_s=100, restart_s=5), entry("young", 8), events=events)
    assert spans(jobs["old"]) == [(0, 30, "fault"), (40, 145, "finished")]
    assert spans(jobs["young"]) == [(145, None, None)]


def test_at_its_time_limit_a_job_stops_when_it_has_saved_or_else_when_its_grace_ends():
    limits = {"time_limit_s": 100, "checkpoint_grace_s": 20}
    jobs = play(
        ONE_NODE,
        entry("saves", 2, checkpoint_s=5, **limits),
        entry("slow", 2, checkpoint_s=50, **limits),
        entry("deaf", 2, **limits),
        entry("next", 4),
    )
    assert [spans(each) for each in jobs.values()] == [
        [(0, 105, "time_limit")],
        [(0, 120, "time_limit")],
        [(0, 120, "time_limit")],
        [(105, None, None)],
    ]


def test_a_spanning_job_waits_while_its_link_is_narrow():
    events = ScenarioEvent(0, spine=("a", "b"), gbps=10), ScenarioEvent(70, spine=("b", "a"), gbps=400)
    jobs = play(region({"ab": 400}, a=[1], b=[1]), entry("j", 16, at_s=1, runs_s=5), events=events)
    assert spans(jobs["j"]) == [(70, 75, "finished")]


def test_the_summary_counts_jobs_use_waits_and_searches():
    entries = entry("wide", 16, runs_s=10), entry("small", 4, at_s=4, runs_s=10)
    summary = simulate(Scenario(region({"ab": 400}, a=[1], b=[1]), 1000, entries)).summary
    assert (summary.jobs, summary.gpu_use, summary.wait_s.p99) == ({"succeeded": 2}, 0.625, 6)
    searches = summary.placement_us, summary.spanning_us, summary.failed_search_us
    assert [timing.count for timing in searches] == [2, 1, 1]


def test_a_scenario_may_have_no_jobs():
    assert play(ONE_NODE) == {}


def test_a_dry_run_needs_only_the_region():
    assert [worker.node for worker in plan_offline(ONE_NODE, job("j", 8)).workers] == ["a0-0"]
    assert plan_offline(ONE_NODE, job("j", 9)).reason.code == "too_large"


def test_the_benchmark_runs_every_job_and_some_of_them_span():
    summary = simulate(churn(2048, jobs=300, seed=1)).summary
    assert summary.jobs == {"succeeded": 300}
    assert summary.spanning_us.count > 0


def test_a_hung_run_is_restarted_after_its_timeout_and_without_one_is_only_flagged():
    timing = {"runs_s": 300, "checkpoint_every_s": 100}
    entries = entry("timed", 4, progress_timeout_s=60, **timing), entry("untimed", 4, **timing)
    events = [ScenarioEvent(at_s, hang=name) for at_s in (150, 330) for name in ("timed", "untimed")]
    jobs = play(ONE_NODE, *entries, events=events, until_s=2000)
    assert spans(jobs["timed"]) == [(0, 210, "failed"), (210, 390, "failed"), (390, 490, "finished")]
    assert (spans(jobs["untimed"]), jobs["untimed"].reason.code) == ([(0, None, None)], "stalled")
