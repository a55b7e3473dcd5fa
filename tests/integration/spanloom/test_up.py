"""How `spanloom up` starts, stops and comes back."""

import json
import os
import re
import signal
import socket
import stat
import sys

import psutil
import pytest

from tests.support.nats import free_port
from tests.support.up import EXAMPLES, PATIENCE_S, TWO_HALLS, eventually, is_gone


@pytest.fixture
def small(user):
    return user.write("region.json", TWO_HALLS), "--data", "data"


def family(up):
    return psutil.Process(up.pid).children(recursive=True)


def child(up, word):
    return next(each for each in psutil.Process(up.pid).children() if word in each.cmdline())


def test_the_example_region_spans_a_mega_job_and_runs_a_small_one(user):
    assert "3 clusters" in user.up().welcome
    clusters = user.json("status")["clusters"]
    assert [cluster["state"] for cluster in clusters] == ["ready"] * 3
    assert sum(pool["gpus"] for cluster in clusters for pool in cluster["pools"]) > 10_000

    user.run("submit", EXAMPLES / "mega.yaml")
    shown = user.run("why", "mega").stdout
    assert len(shown.splitlines()) < 30
    assert re.search(r"hall-a - hall-b +3,200", shown)
    (run,) = user.wait_for("mega", "running")["runs"]
    assert {worker["cluster"] for worker in run["workers"]} == {"hall-a", "hall-b"}
    assert sorted(link["reserved_gbps"] for link in user.json("status")["spine"]) == [0, 0, 3200]

    user.run("submit", EXAMPLES / "hello.yaml")
    user.wait_for("hello", "succeeded")
    for worker in (0, 3):
        assert f"hello from rank {worker}," in user.run("logs", "hello", "--worker", worker).stdout


def test_the_commands_that_the_welcome_suggests_work(user):
    lines = iter(user.up().stdout.readline, "")
    next(line for line in lines if "In another terminal" in line)
    for expected in ("Region example", "nodes in hall-a, hall-b", "running", "cancelled"):
        arguments = next(lines).rpartition("spanloom ")[2].split()
        assert expected in user.run(*arguments).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a parent-death signal")
def test_sigkill_leaves_no_process_and_a_restart_restores_the_state(user, small):
    port = free_port()
    up = user.up(*small, port=port)
    token = (user.home / "data/admin.token").read_text()
    user.submit(name="holder", gpus=24)
    user.submit(name="sleeper", gpus=8, command=["sleep", "600"])
    user.submit(name="waiter", gpus=24)
    runs = user.wait_for("holder", "running")["runs"]
    user.wait_for("sleeper", "running")
    eventually(lambda: ["sleep", "600"] in [process.cmdline() for process in family(up)])
    processes = family(up)

    up.kill()
    user.up("--data", "data", port=port)

    eventually(lambda: all(map(is_gone, processes)))
    assert (user.home / "data/admin.token").read_text() == token
    assert user.wait_for("holder", "running")["runs"] == runs
    user.run("cancel", "holder")
    user.wait_for("waiter", "running")


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_stops_everything_cleanly(user, small, send, number):
    up = user.up(*small)
    user.submit(name="sleeper", gpus=8, command=["sleep", "600"])
    user.wait_for("sleeper", "running")
    processes = family(up)
    send(up.pid, number)
    assert up.communicate(timeout=PATIENCE_S)[1] == ""
    assert up.returncode == 0
    eventually(lambda: all(map(is_gone, processes)))
    assert not any("Traceback" in log.read_text() for log in (user.home / "data/logs").iterdir())
    assert "no region is running" in user.run("jobs", status=1).stderr


def test_children_that_crash_are_restarted(user, small):
    up = user.up(*small)
    for word in ("--store_dir", "gateway", "edge"):
        crashed = child(up, word)
        crashed.kill()
        assert any("Restarting" in line for line in up.stderr)
    user.submit(name="after", gpus=32, command=["true"])
    user.wait_for("after", "succeeded")


def test_a_running_region_is_kept_from_other_users_and_from_a_second_up(user, small):
    up = user.up(*small, "--json")
    token_file = user.home / "data/admin.token"
    assert json.loads(up.welcome)["token_file"] == str(token_file)
    config = user.home / "data/nats/nats.conf"
    for path in (token_file, config, *user.home.glob("**/running/*.json")):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600

    port, credential = re.search(r':(\d+)".*token: "(\w+)"', config.read_text(), re.DOTALL).groups()
    assert not any(credential in " ".join(process.cmdline()) for process in family(up))
    with socket.create_connection(("127.0.0.1", int(port))) as connection, connection.makefile() as replies:
        connection.sendall(b"CONNECT {}\r\nPING\r\n")
        assert "Authorization Violation" in replies.readline() + replies.readline()
    user.submit(name="nosy", gpus=1, command=["env"])
    user.wait_for("nosy", "succeeded")
    assert credential not in user.run("logs", "nosy").stdout

    assert "in use by another" in user.run("up", *small, "--port", 0, status=1).stderr
    up.terminate()
    up.wait(PATIENCE_S)
    other = user.write("other.json", TWO_HALLS | {"region": "other"})
    assert "holds region 'small'" in user.run("up", other, "--data", "data", "--port", 0, status=2).stderr


def test_an_existing_nats_server_is_used_instead(nats_server, user, small):
    up = user.up(*small, "--nats-url", nats_server.url)
    assert not any("nats-server" in process.name() for process in family(up))
    user.submit(name="job", gpus=8)
    user.wait_for("job", "running")
    assert any(nats_server.folder.glob("jetstream/*/streams/spanloom-small"))


def test_the_two_services_run_on_their_own(nats_server, user, small):
    port = free_port()
    (user.home / "token").write_text("a-token-for-this-test\n")
    user.env |= {"SPANLOOM_NATS_URL": nats_server.url}
    services = [
        user.start("gateway", "region.json", "--token-file", "token", "--port", port),
        user.start("edge", "region.json", "--cluster", "b", "--json"),
    ]
    user.env |= {"SPANLOOM_URL": f"http://127.0.0.1:{port}", "SPANLOOM_TOKEN": "a-token-for-this-test"}
    user.submit(name="job", gpus=8, command=["true"])
    assert user.wait_for("job", "succeeded")["runs"][0]["workers"][0]["cluster"] == "b"
    for service in reversed(services):
        service.terminate()
        assert service.wait(PATIENCE_S) == 0


def test_a_bad_region_starts_nothing(user):
    region = user.write("typo.json", TWO_HALLS | {"spines": []})
    assert re.search("typo.json.*spines", user.run("up", region, "--data", "data", status=2).stderr)
    assert not (user.home / "data").exists()


def test_a_refused_edit_leaves_the_region_and_its_jobs_as_they_were(user, small):
    up = user.up(*small)
    user.submit(name="holder", gpus=32)
    runs = user.wait_for("holder", "running")["runs"]
    up.terminate()
    up.wait(PATIENCE_S)

    shrunk = {"name": "a", "levels": [], "nodes": [{"names": "elsewhere", "profile": "node"}]}
    edited = user.write("edited.json", TWO_HALLS | {"clusters": [shrunk], "spine": []})
    said = user.run("up", edited, "--data", "data", "--port", 0, status=1).stderr
    assert re.search("edited.json: .*cluster b still runs jobs", said)

    assert "2 clusters" in user.up("--data", "data").welcome
    assert user.wait_for("holder", "running")["runs"] == runs
    assert "elsewhere" not in user.run("audit", "export").stdout


def test_a_taken_port_is_named(user, small):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in user.run("up", *small, "--port", port, status=1).stderr


def test_an_absent_nats_server_is_named(user, small):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        said = user.run("up", *small, "--port", 0, "--nats-url", f"nats://hush@{address}", status=1).stderr
    assert address in said
    assert "hush" not in said


def test_a_child_that_cannot_start_is_shown_with_its_cause(user, small):
    (user.home / "data/nats").mkdir(parents=True)
    (user.home / "data/nats/jetstream").write_text("a file, where its store should be")
    said = user.run("up", *small, "--port", 0, status=1).stderr
    assert "nats could not start" in said
    assert "not a directory" in said


@pytest.mark.parametrize("token", ["x", "fifteen-letters", "x" + " " * 20])
def test_a_short_admin_token_is_refused(user, small, token):
    (user.home / "data").mkdir()
    (user.home / "data/admin.token").write_text(token)
    gateway = (
        "gateway",
        "region.json",
        "--token-file",
        "data/admin.token",
        "--nats-url",
        f"nats://127.0.0.1:{free_port()}",
    )
    for command in (("up", *small), gateway):
        refusal = user.run(*command, "--port", free_port(), status=2).stderr
        assert "admin.token: an admin token needs at least 16 characters" in refusal
