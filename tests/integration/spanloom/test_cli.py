"""The daily commands, against one running region."""

import json
import os
import pty
import signal

import pytest

from tests.support.manifests import pod, pytorch_job
from tests.support.up import EXAMPLES, PATIENCE_S, TWO_HALLS, User


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("home"))
    try:
        user.up(user.write("region.json", TWO_HALLS), "--most-processes", 4)
        yield user
    finally:
        user.close()


def test_a_failing_worker_stops_its_gang_and_a_retry_succeeds(user):
    # The first time, the last worker fails while the others, in both halls, would sleep on.
    script = """
        echo "attempt $SPANLOOM_ATTEMPT"
        [ $SPANLOOM_ATTEMPT = 1 ] || exit 0
        [ $NODE_RANK = 2 ] && exit 7
        exec sleep 600
    """
    user.submit(name="flaky", gpus=24, retries=1, command=["sh", "-c", script])
    first, second = user.wait_for("flaky", "succeeded")["runs"]
    assert (first["ended_by"], second["ended_by"]) == ("failed", "finished")
    assert first["workers"][2]["exit_code"] == 7
    assert user.run("logs", "flaky").stdout == "attempt 2\n"
    earlier = user.json("logs", "flaky", "--worker", 2, "--attempt", 1)
    assert earlier["text"] == "attempt 1\n"


def test_a_job_is_suspended_resumed_and_cancelled(user):
    job = user.submit(name="holder", gpus=32)
    user.wait_for("holder", "running")
    assert user.json("plan", "job.json")["fits"] is False
    assert user.json("suspend", "holder")["state"] != "running"
    user.wait_for("holder", "suspended")
    assert "would start now" in user.run("plan", "job.json").stdout
    assert user.json("resume", job["id"][:-1])["state"] != "queued"
    assert len(user.wait_for("holder", "running")["runs"]) == 2
    assert job["id"] in user.run("jobs", "--state", "running").stdout
    user.run("cancel", job["id"])
    user.wait_for("holder", "cancelled")
    user.run("resume", "holder", status=1)


def test_following_a_log_ends_with_the_run(user):
    script = f"echo one; until [ -e '{user.home}/go' ]; do sleep 0.1; done; echo two"
    user.submit(name="slow", gpus=1, command=["sh", "-c", script])
    follower, interrupted = user.start("logs", "-f", "slow"), user.start("logs", "-f", "slow")
    assert follower.stdout.readline() == interrupted.stdout.readline() == "one\n"
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.communicate(timeout=PATIENCE_S)[1].strip() == "Aborted!"
    (user.home / "go").touch()
    assert follower.communicate(timeout=PATIENCE_S) == ("two\n", "")
    assert follower.returncode == 0


def test_a_log_is_exact_in_a_pipe_and_harmless_on_a_terminal(user):
    user.submit(name="loud", gpus=1, command=["printf", "\x1b[2J[bold]"])
    user.wait_for("loud", "succeeded")
    assert user.run("logs", "loud").stdout == "\x1b[2J[bold]"
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(terminal, "wb") as stdout:
        assert user.start("logs", "loud", stdout=stdout).wait(PATIENCE_S) == 0
        assert shown.read(100) == rb"\x1b[2J[bold]"


def test_a_gang_above_the_process_limit_is_told_so(user):
    user.submit(name="crowd", gpus=8, gpus_per_worker=1, clusters=["a"], command=["true"])
    assert "4: raise `--most-processes`" in user.wait_for("crowd", "failed")["reason"]["message"]


def test_following_prints_every_run_and_ends_with_the_status_of_the_worker_that_failed(user):
    # Worker 0 answers its SIGTERM with a status of its own, which is not the cause.
    script = """
        [ $NODE_RANK = 0 ] || { until rm said 2> /dev/null; do sleep 0.05; done; exit $CODE; }
        trap 'exit 1' TERM; echo "try $SPANLOOM_ATTEMPT"; touch said; sleep 600 & wait
    """
    options = "--name", "doomed", "--gpus", 16, "--retries", 1, "--env", "CODE=7", "--follow"
    assert user.run("submit", *options, "--", "sh", "-c", script, status=7).stdout == "try 1\ntry 2\n"
    assert json.loads(user.run("wait", "doomed", "--json", status=7).stdout)["state"] == "failed"


def test_a_manifest_runs_as_local_processes_each_with_its_roles_command(user):
    master, worker = (pod(command=["echo", role, "$(RANK) of $(WORLD_SIZE)"]) for role in ("boss", "hand"))
    file = user.write("manifest.json", pytorch_job(master, worker))
    assert user.run("submit", file, "--follow").stdout == "boss 0 of 3\n"
    assert user.run("logs", "train", "--worker", 2).stdout == "hand 2 of 3\n"


def test_the_example_manifest_runs_with_no_warning(user):
    said = user.run("submit", EXAMPLES / "pytorchjob.yaml", "--strict", "--follow").stdout
    assert said == "rank 0 of 4 meets at 127.0.0.1:23456\n"


def test_one_key_makes_one_job(user):
    file = user.write("once.json", {"name": "once", "gpus": 1, "command": ["true"]})
    assert len({user.json("submit", file, "--idempotency-key", "k")["id"] for _ in range(2)}) == 1


@pytest.mark.parametrize(
    ("mistake", "status"),
    [({"gpsu": 8}, 2), ({"parallelism": {"tensor": 3}}, 2), ({"gpus": 4096}, 1)],
    ids=["misspelt", "indivisible", "too large"],
)
def test_a_refusal_names_the_file_and_records_nothing(user, mistake, status):
    file = user.write("wrong.json", {"name": "wrong", "gpus": 8} | mistake)
    assert "wrong.json" in user.run("submit", file, status=status).stderr
    assert "wrong" not in [job["name"] for job in user.json("jobs")["jobs"]]


def test_an_export_verifies_and_replays_until_it_is_edited(user):
    user.submit(name="audited", gpus=1, command=["true"], env={"KEY": "hush"})
    user.wait_for("audited", "succeeded")
    head = user.run("audit", "head").stdout.strip()
    export = user.run("audit", "export", "--redact").stdout
    assert "hush" in user.run("audit", "export").stdout
    assert "hush" not in export

    path = user.home / "log.jsonl"
    path.write_text(export, encoding="utf-16", newline="\r\n")
    assert "intact" in user.run("audit", "verify", path, "--head", head).stdout
    assert user.json("audit", "state", path)["jobs"][-1]["state"] == "succeeded"
    assert user.json("audit", "state", path, "--at", 1)["jobs"] == []
    assert user.json("audit", "state", path, "--at", "2001-01-01T00:00Z")["jobs"] == []

    path.write_text(export.replace('"audited"', '"another"'))
    first_bad = next(json.loads(line)["sequence"] for line in export.splitlines() if '"audited"' in line)
    assert f"record {first_bad}:" in user.run("audit", "verify", path, status=1).stderr


def test_a_redacted_export_holds_nothing_private_of_a_job_that_failed(user):
    user.submit(name="missing", gpus=1, command=["unspeakable"])
    user.submit(name="keyed", gpus=1, command=["true"], env={"unspeakable": {"secret": "s", "key": "k"}})
    for job in ("missing", "keyed"):
        user.wait_for(job, "failed")
    assert "unspeakable" in user.run("audit", "export").stdout
    assert "unspeakable" not in user.run("audit", "export", "--redact").stdout


def test_a_closed_pipe_ends_a_command_quietly(user):
    process = user.start("audit", "export")
    process.stdout.close()
    assert process.stderr.read() == ""


def test_a_scenario_and_a_plan_need_no_server(user):
    assert "successful search" in user.run("simulate", EXAMPLES / "scenario.yaml").stdout
    for gpus, fits in ((24, True), (4096, False)):
        file = user.write("plan.json", {"name": "j", "gpus": gpus})
        assert user.json("plan", file, "--region", "region.json")["fits"] is fits


def test_a_days_work_from_an_estimate_to_a_resubmission(user):
    user.submit(name="hog", gpus=32, time_limit_s=7300)
    user.wait_for("hog", "running")
    user.submit(name="patient", gpus=8, command=["sh", "-c", "echo $WORD"], env={"WORD": "sealed"})
    assert "in ~2h" in user.run("jobs", "--mine", "--state", "queued").stdout
    assert "time limit of 11,000 s" in user.run("change", "hog", "--time-limit-s", 11000).stdout
    assert "in ~3h" in user.run("queue").stdout
    for command in ("why", "show"):
        assert "Estimated start: " in user.run(command, "patient").stdout
    assert user.run("jobs", "--owner", "nobody").stdout == "No jobs.\n"
    user.run("cancel", "patient", "hog")
    again = user.json("resubmit", "patient")["id"]
    user.run("wait", again)
    assert user.run("logs", again).stdout == "sealed\n"
    assert "Finished." in user.run("show", again).stdout
