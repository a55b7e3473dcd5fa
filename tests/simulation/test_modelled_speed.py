"""`speed: modelled`: placements and neighbours show in finishing times, saves and goodput."""

import msgspec
import pytest
from msgspec import UNSET

from spanloom.files.scenario import load_scenario
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent
from spanloom_sim import speeds
from spanloom_sim.report.page import report_page
from spanloom_sim.simulate import simulate
from tests.support.fabrics import with_network
from tests.support.regions import entry, hall, region
from tests.support.up import TWO_HALLS

MODEL = {"model": {"parameters": 70 * 10**9, "global_batch": 64, "zero": 3, "step_s": 1}}


def thin(*racks):
    return region(a=with_network(hall("a", *racks), oversubscription={"rack": 8}))


def play(where, *entries, events=(), until_s=100_000, speed="modelled"):
    result = simulate(Scenario(where, until_s, entries, events, speed))
    return {job.name: job.runs for job in result.jobs}, result.summary


def down(at_s, for_s=1):
    return tuple(
        ScenarioEvent(time_s, node="a0-0", cluster="a", health=health)
        for time_s, health in ((at_s, "down"), (at_s + for_s, "healthy"))
    )


def exact_speed(where, gpus):
    return 100 / play(where, entry("j", gpus, runs_s=100, **MODEL))[0]["j"][0].end_s


def test_only_a_job_with_a_model_on_a_thin_link_is_slowed_and_only_if_asked():
    def end_s(where, keys, speed="modelled"):
        return play(where, entry("j", 16, runs_s=100, **keys), speed=speed)[0]["j"][0].end_s

    assert end_s(thin(1, 1), MODEL) > 200
    assert end_s(thin(1, 1), MODEL, "fixed") == end_s(thin(1, 1), {}) == 100
    assert end_s(thin(2), MODEL) == end_s(region(a=[1, 1]), MODEL) == 100


def test_the_time_lost_is_not_kept_work():
    runs, summary = play(thin(1, 1), entry("j", 16, runs_s=900, **MODEL))
    (run,), hours = runs["j"], summary.gpu_hours
    assert (hours.kept, hours.slowed) == pytest.approx((4, 16 * (run.end_s - 900) / 3600))
    assert run.speed == summary.speed == summary.gpu_time.total.goodput == round(900 / run.end_s, 4)
    assert list(summary.gpu_time.tenants.values()) == [summary.gpu_time.total]


@pytest.mark.parametrize("events", [(), (ScenarioEvent(900, cancel="j"),)], ids=["running", "cancelled"])
def test_nor_is_it_in_a_run_that_never_finishes(events):
    total = play(thin(1, 1), entry("j", 16, **MODEL), events=events, until_s=900)[1].gpu_time.total
    kept = 4 * exact_speed(thin(1, 1), 16)
    expected = kept, 4 - kept, 0 if events else kept
    assert (total.kept, total.slowed, total.unsaved) == pytest.approx(expected, abs=1e-5)


def test_saves_follow_the_work_and_what_a_fault_destroys_is_redone_in_full():
    speed = exact_speed(thin(1, 1), 16)
    job = entry("j", 16, runs_s=900, checkpoint_every_s=400, restart_s=9, **MODEL)
    runs, summary = play(thin(1, 1), job, events=down(500 / speed))
    second, hours = runs["j"][1], summary.gpu_hours
    assert second.end_s - second.start_s == pytest.approx(9 + 500 / speed)
    expected = 4, 16 * 100 / speed / 3600, 16 * 9 / 3600, 4 / speed - 4
    assert (hours.kept, hours.redone, hours.overhead, hours.slowed) == pytest.approx(expected, abs=1e-5)


def test_a_job_that_is_asked_to_save_keeps_only_the_work_that_it_did():
    jobs = (
        entry("j", 16, runs_s=900, checkpoint_s=10, **MODEL),
        entry("urgent", 16, at_s=700, runs_s=225, priority=1),
    )
    runs, summary = play(thin(1, 1), *jobs)
    assert [run.ended_by for run in runs["j"]] == ["preempted", "finished"]
    assert summary.gpu_hours.kept == pytest.approx(5, abs=1e-5)


def test_a_neighbour_slows_a_job_for_as_long_as_it_stays():
    def end_s(stays_s):
        cancel = ScenarioEvent(10 + stays_s, cancel="other")
        jobs = entry("j", 40, runs_s=1000, **MODEL), entry("other", 32, at_s=10, **MODEL)
        return play(thin(3, 3, 3), *jobs, events=(cancel,))[0]["j"][0].end_s

    alone_s = 1000 / exact_speed(thin(3, 3, 3), 40)
    assert end_s(100) > alone_s + 10
    assert end_s(200) - alone_s == pytest.approx(2 * (end_s(100) - alone_s))


def test_a_gang_is_priced_again_only_if_its_own_links_change(monkeypatch):
    priced, cost_of = [], speeds.cost_of
    monkeypatch.setattr(speeds, "cost_of", lambda *given: priced.append(given) or cost_of(*given))
    others = (entry(f"k{at}", 32, at_s=20 * at, runs_s=10) for at in range(1, 4))
    runs, _ = play(thin(2, 2, 2, 2), entry("j", 32, runs_s=100, **MODEL), *others)
    assert runs["k3"][0].end_s < runs["j"][0].end_s
    assert len(priced) == 1


def test_a_job_is_slowed_while_its_spine_link_is_narrow():
    def run(*events):
        job = entry("j", 16, runs_s=100, spine_gbps=100, **MODEL)
        return play(region({"ab": 100}, a=[1], b=[1]), job, events=events)[0]["j"][0]

    narrowed = run(
        ScenarioEvent(10, spine=("a", "b"), gbps=50), ScenarioEvent(20, spine=("a", "b"), gbps=100)
    )
    assert narrowed.ended_by == "finished"
    assert narrowed.end_s - run().end_s == pytest.approx(5, abs=0.2)


def test_a_job_in_a_slice_is_slowed_by_its_links_and_not_by_the_slice():
    jobs = entry("lab", 16, kind="slice"), entry("j", 16, at_s=1, runs_s=100, slice="lab", **MODEL)
    assert play(thin(1, 1), *jobs)[0]["j"][0].speed == round(exact_speed(thin(1, 1), 16), 4)


def test_only_a_modelled_result_and_its_report_speak_of_speed():
    for speed in ("fixed", "modelled"):
        scenario = Scenario(thin(1, 1), 1000, (entry("j", 16, runs_s=10, **MODEL),), speed=speed)
        result = simulate(scenario)
        shown = (
            result.summary.speed is not UNSET,
            b"slowed" in msgspec.json.encode(result),
            "Slowed by links" in report_page("", scenario, result),
        )
        assert set(shown) == {speed == "modelled"}


def test_a_file_chooses_the_speed(tmp_path):
    def load(**keys):
        (path := tmp_path / "day.json").write_bytes(
            msgspec.json.encode({"region": TWO_HALLS, "until_s": 1} | keys)
        )
        return load_scenario(path).speed

    assert (load(), load(speed="modelled")) == ("fixed", "modelled")
    with pytest.raises(InputError, match="modelled"):
        load(speed="modeled")
