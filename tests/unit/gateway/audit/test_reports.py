"""The audit commands, on one afternoon of a region with two nodes."""

import csv
import io
import json

import msgspec
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from spanloom.cli import main
from spanloom_gateway.audit.usage import usage
from spanloom_gateway.audit.workload import workload_of
from spanloom_gateway.core.commands import Cancel, Configure
from spanloom_schemas.log.decisions import JobCancelled
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.log_builder import submitted
from tests.support.played_log import PlayedLog
from tests.support.regions import ACTOR, RecordedWorld, rack, region
from tests.support.up import TWO_HALLS

HOUR_S = 3600
TENANTS = (Tenant("lab", floor={"gpus": 4}), Tenant("owner", floor={"gpus": 8}))


def wait_until(world, hours):
    world.clock.at(hours * HOUR_S, lambda: None)
    world.run_until(hours * HOUR_S)


@pytest.fixture(scope="module")
def afternoon():
    """`big` has all 16 GPUs for an hour, makes way for `urgent` for two, and then runs three more."""
    world = RecordedWorld(region(a=[2], tenants=TENANTS, policy=Policy(min_run_s=0)))
    world.place("big", 16, tenant="lab", runs_s=4 * HOUR_S, checkpoint_s=0, command=["hush"])
    wait_until(world, 1)
    world.submit("urgent", 8, tenant="owner", runs_s=2 * HOUR_S)
    world.run_until(10 * HOUR_S)
    return world


@pytest.fixture(params=["export", "archive"])
def log(request, afternoon, tmp_path):
    if request.param == "archive":
        return PlayedLog(afternoon.events).archived(tmp_path / "archive").folder
    return exported(afternoon, tmp_path)


def exported(world, folder):
    (folder / "log.jsonl").write_bytes(b"".join(PlayedLog(world.events).export()))
    return folder / "log.jsonl"


def audit(*arguments, status=0):
    result = CliRunner().invoke(main, ["audit", *map(str, arguments)])
    assert (result.exit_code, "fault in Spanloom" in result.output) == (status, False), result.output
    return result.output


def answer(*arguments):
    return json.loads(audit(*arguments, "--json"))


def test_verify_and_state_read_either_form(log):
    assert "intact" in audit("verify", log)
    jobs = answer("state", log, "--at", "7200.0")["jobs"]
    assert [(job["name"], len(job["runs"]), job["state"] == "running") for job in jobs] == [
        ("big", 1, False),
        ("urgent", 1, True),
    ]


def test_a_gpu_has_one_holder_after_another(afternoon, log):
    node = afternoon.job("urgent").runs[0].workers[0].node
    holdings = answer("gpu", log, node, 3)["holdings"]
    assert [(held["name"], held["from_s"], held["to_s"], held["ended_by"]) for held in holdings] == [
        ("big", 0, HOUR_S, "preempted"),
        ("urgent", HOUR_S, 3 * HOUR_S, "finished"),
        ("big", 3 * HOUR_S, 6 * HOUR_S, "finished"),
    ]
    assert answer("gpu", log, node, 3, "--at", "1970-01-01T02:00Z")["holdings"] == [holdings[1]]
    assert answer("gpu", log, node, 3, "--at", holdings[2]["from_sequence"])["holdings"] == [holdings[2]]
    assert "Nobody" in audit("gpu", log, node, 3, "--at", holdings[2]["to_sequence"])
    assert "urgent" in audit("gpu", log, node, 3)


def test_a_story_says_who_submitted_a_job_and_who_evicted_it(log):
    (story,) = answer("job", log, "big")["stories"]
    moments = {moment["type"]: moment for moment in story["moments"]}
    assert (story["job"]["state"], moments["job.submitted.v1"]["by"]) == ("succeeded", ACTOR)
    stop = moments["gang.stopped.v1"]
    assert stop["at_s"] == HOUR_S
    assert f"job urgent (urgent, of tenant owner, submitted by {ACTOR})" in stop["text"]
    assert story["job"]["runs"][0]["reason"]["message"] in stop["text"]
    assert "evicts job big" in audit("job", log, "urgent")
    assert "hush" not in audit("job", log, "big") + json.dumps(story)


def test_a_job_that_left_memory_long_ago_still_has_its_story(tmp_path):
    world = RecordedWorld(region(a=[1]))
    world.submit("j0", 8, runs_s=0)
    for number in range(1200):
        world.events += [submitted(f"later{number}"), JobCancelled(1.0, ACTOR, f"later{number}")]
    (story,) = answer("job", exported(world, tmp_path), "j0")["stories"]
    assert story["job"] == json.loads(msgspec.json.encode(world.job("j0")))


def hours(*arguments, columns=slice(5)):
    result = CliRunner().invoke(main, ["audit", "usage", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return [row[columns] for row in csv.reader(io.StringIO(result.stdout), quoting=csv.QUOTE_NONNUMERIC)]


@pytest.fixture(scope="module")
def setback():
    """`timer` saves hourly, loses its node after two and a half, and takes a quarter of one to restart."""
    world = RecordedWorld(region(a=[2]))
    run = world.place("timer", 8, runs_s=4 * HOUR_S + 900, checkpoint_every_s=HOUR_S, restart_s=900)
    wait_until(world, 2.5)
    world.record(HealthChanged("a", run.workers[0].node, "down"))
    world.run_until(10 * HOUR_S)
    return world


def test_usage_says_what_became_of_the_hours_in_its_window_whenever_they_were_lost(setback, tmp_path):
    log, fates = exported(setback, tmp_path), slice(6, 9)
    assert hours(log, columns=fates) == [["kept", "redone", "overhead"], [34, 4, 2]]
    assert hours(log, "--to", 2.25 * HOUR_S, columns=fates)[1] == [16, 2, 0]
    assert hours(log, "--from", 2.25 * HOUR_S, "--to", 3 * HOUR_S, columns=fates)[1] == [2, 2, 2]
    assert answer("usage", log)["gpu_time"]["tenants"]["default"]["redone_by"] == {"fault": 4}


def test_a_redacted_export_shows_the_same_losses(setback):
    lines = PlayedLog(setback.events).export(redact=True)
    assert b"simulated" not in b"".join(lines[1:])
    assert usage(lines, 0, None, 0).gpu_time.total.redone_by == {"fault": 4}


def test_whatif_plays_a_job_as_the_log_has_seen_it_save_and_without_the_work_that_it_redid(setback):
    (entry,) = workload_of(PlayedLog(setback.events).export()).scenario.jobs
    assert (entry.checkpoint_s, entry.checkpoint_every_s, entry.restart_s) == (None, HOUR_S, 900)
    assert entry.runs_s == 4 * HOUR_S + 900


def test_exclusive_work_is_billed_once_for_the_idle_gpus_beside_it(tmp_path):
    world = RecordedWorld(region(a=[2]))
    world.place("long", 2, exclusive=True, runs_s=2 * HOUR_S)
    world.place("short", 2, exclusive=True, runs_s=HOUR_S)
    wait_until(world, 3)
    world.place("no-gpus", 0, exclusive=True, runs_s=HOUR_S)
    world.run_until(5 * HOUR_S)
    (row,) = answer("usage", exported(world, tmp_path))["usage"]
    assert (row["gpu_hours"], row["exclusive_idle"]) == (6, 4 + 6 + 8)


def test_gpu_hours_are_split_at_the_floor(log):
    assert hours(log) == [
        ["tenant", "model", "gpu_hours", "inside_floor", "above_floor"],
        ["lab", "H100", 64, 16, 48],
        ["owner", "H100", 16, 16, 0],
    ]
    assert hours(log, "--from", 1800, "--to", 7200)[1:] == [
        ["lab", "H100", 8, 2, 6],
        ["owner", "H100", 8, 8, 0],
    ]


def test_a_run_that_the_log_does_not_end_counts_until_the_time_asked_for_but_not_past_now(
    tmp_path, monkeypatch
):
    world = RecordedWorld(region(a=[2], tenants=TENANTS))
    world.place("long", 16, tenant="lab")
    log = exported(world, tmp_path)
    monkeypatch.setattr("time.time", lambda: 5 * HOUR_S)
    assert hours(log, "--to", 2 * HOUR_S)[1:] == [["lab", "H100", 32, 8, 24]]
    assert hours(log, "--from", 4 * HOUR_S, "--to", 9 * HOUR_S)[1:] == [["lab", "H100", 16, 4, 12]]
    assert "jobs still run" in audit("usage", log, "--to", 2 * HOUR_S)
    assert "give --to" in audit("usage", log)


def test_usage_warns_of_nothing_once_every_run_has_ended(log):
    assert "Warning" not in audit("usage", log, "--to", 99 * HOUR_S)


def test_the_floor_counts_as_it_was_at_each_moment_and_by_model(tmp_path):
    lab = Tenant("lab", floor={"gpus": 6, "gpus/H100": 4})
    where = region(a=[1, rack(1, "amd")], tenants=(lab,))
    world = RecordedWorld(where)
    world.place("n", 8, tenant="lab", accelerator={"vendor": "nvidia"})
    world.place("m", 8, tenant="lab", accelerator={"vendor": "amd"})
    wait_until(world, 1)
    world.command(Configure(ACTOR, replace(where.config, tenants=(Tenant("lab", floor={"gpus": 16}),))))
    wait_until(world, 2)
    world.command(Cancel(ACTOR, "n"))
    assert hours(exported(world, tmp_path))[1:] == [["lab", "H100", 16, 12, 4], ["lab", "MI300X", 16, 10, 6]]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", '@SUM(1,"2")', " =1"])
def test_a_name_that_looks_like_a_formula_stays_text(name, tmp_path):
    world = RecordedWorld(region(a=[1], tenants=(Tenant(name),)))
    world.place("j", 8, tenant=name, runs_s=HOUR_S)
    world.run_until(HOUR_S)
    assert hours(exported(world, tmp_path))[1:] == [[f"'{name}", "H100", 8, 0, 8]]


def test_whatif_repeats_the_past_and_then_changes_the_tenants(log, tmp_path):
    (tmp_path / "tenants.yaml").write_text("tenants: [{name: lab, floor: {gpus: 16}}, {name: owner}]")
    cases = answer("whatif", log, "--tenants", tmp_path / "tenants.yaml")
    assert cases["baseline"] == cases["recorded"]
    assert (cases["baseline"]["total"]["preemptions"], cases["baseline"]["gpu_use"]) == (1, 0.8333)
    changed = cases["changed"]
    assert (changed["total"]["preemptions"], changed["tenants"]["owner"]["wait_p50_s"]) == (0, 3 * HOUR_S)
    assert "83.3% recorded" in audit("whatif", log, "--tenants", tmp_path / "tenants.yaml")


def test_whatif_plays_on_other_hardware_and_counts_what_it_would_reject(log, tmp_path):
    (tmp_path / "region.json").write_text(json.dumps(TWO_HALLS | {"tenants": [{"name": "lab"}]}))
    changed = answer("whatif", log, "--region", tmp_path / "region.json")["changed"]
    assert (changed["total"]["rejected"], changed["tenants"]["lab"]["gpu_hours"]) == (1, 64)
    assert changed["gpu_use"] == round(64 / (32 * 6), 4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("gpu", "a0-9", 0), "a0-9"),
        (("gpu", "a0-0", 8), "has 8 GPUs"),
        (("gpu", "a0-0", 0, "--cluster", "z"), "cluster"),
        (("job", "nobody"), "no job has the id or name"),
        (("usage", "--from", "soon"), "expected a Unix time"),
        (("usage", "--from", 9, "--to", 1), "before --from"),
        (("whatif",), "--region or --tenants"),
        (("whatif", "--tenants", "absent.yaml"), "absent.yaml"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(log, arguments, cause):
    assert cause in audit(arguments[0], log, *arguments[1:], status=2)


def test_a_folder_that_is_no_archive_is_refused(tmp_path):
    assert "holds no archive" in audit("usage", tmp_path, status=2)
