"""`logs`, `exec` and `submit --interactive` against `spanloom up`."""

import json
import subprocess
import sys

import psutil
import pytest

from spanloom import AsyncClient, Client, ClientError, RefusalError
from tests.support import sessions
from tests.support.nats import free_port
from tests.support.up import TWO_HALLS, User, eventually, is_gone


class Region:
    def __init__(self, user):
        self.user, port = user, free_port()
        user.up(user.write("region.json", TWO_HALLS), "--data", "data", port=port)
        self.url = f"http://127.0.0.1:{port}"
        self.admin = Client(self.url, (user.home / "data/admin.token").read_text().strip())
        self.token = self.issue("mia")["token"]
        self.mia = Client(self.url, self.token)

    def issue(self, holder):
        body = {"holder": holder, "grants": [{"role": "member", "tenant": "default"}]}
        return self.admin.call("POST", "/v1/tokens", dict, body)

    def spawn(self, *arguments, token=None, **how):
        environment = self.user.env | {"SPANLOOM_URL": self.url, "SPANLOOM_TOKEN": token or self.token}
        return subprocess.Popen([sys.executable, "-m", "spanloom", *arguments], env=environment, **how)

    def run(self, script="exec sleep 999", gpus=2):
        spec = {"name": "j", "gpus": gpus, "gpus_per_worker": 1, "command": ["sh", "-c", script]}
        return self.mia.wait(self.mia.submit(spec), "running", timeout_s=60).id


@pytest.fixture(scope="module")
def region(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("home"))
    try:
        yield Region(user)
    finally:
        user.close()


def test_all_workers_lines_come_in_the_order_in_which_they_were_printed(region, tmp_path):
    turn = (
        f"until [ -e {tmp_path}/$n ]; do sleep 0.02; done; echo line $n; sleep 0.2; touch {tmp_path}/$((n+1))"
    )
    job = region.run(f"for n in $NODE_RANK $((NODE_RANK+2)); do {turn}; done")
    with region.spawn("logs", job, "--all", "-f", stdout=subprocess.PIPE, text=True) as follower:
        (tmp_path / "0").touch()
        assert sorted(follower.stdout) == ["[0] line 0\n", "[0] line 2\n", "[1] line 1\n", "[1] line 3\n"]
    assert [line.data for line in region.mia.log_lines(job)] == [b"line %d\n" % n for n in range(4)]
    assert [(line.worker, line.data) for line in region.mia.log_lines(job, tail=1)] == [
        (0, b"line 2\n"),
        (1, b"line 3\n"),
    ]
    assert b"".join(region.mia.logs(job, worker=1, tail=1)) == b"line 3\n"


def test_exec_with_pipes_and_with_a_terminal(region):
    job = region.run()
    sessions.check_pipes(region.spawn, job)
    sessions.check_terminal(region.spawn, job)
    with region.mia.exec(job, ["/missing"]) as session:
        assert b"cannot run '/missing'" in b"".join(stderr for _, stderr in session.output())
    assert session.exit_code == 127
    with region.spawn("exec", job, "--json", "--", "echo", "hi", **sessions.PIPES) as process:
        assert json.loads(process.communicate()[0]) == {"stdout": "hi\n", "stderr": "", "exit_code": 0}


async def test_only_the_owner_enters_and_the_log_says_so_first(region):
    job, since = region.run(), region.admin.sequence()
    async with AsyncClient(region.url, region.token) as mia, await mia.exec(job, ["cat", "-"]) as session:
        newest = region.admin.sequence()
        for other in (region.admin, Client(region.url, region.issue("zoe")["token"])):
            with pytest.raises(ClientError, match="only mia"):
                other.exec(job)
            with pytest.raises(ClientError, match="only mia"):
                other.call("GET", f"/v1/jobs/{job}/sessions/{session.id}/output", dict)
        await session.write(b"hello", is_last=True)
        assert b"".join([stdout async for stdout, _ in session.output()]) == b"hello"
    entry = next(
        each for each in region.admin.events(since=since) if "session.opened" in json.dumps(each.events)
    )
    assert entry.sequence <= newest
    assert [(event["actor"], event["session"]) for event in entry.events if "session" in event] == [
        ("mia", session.id)
    ]


def test_a_session_ends_with_its_run(region):
    job = region.run()
    client, pid = sessions.start_sleeper(region.spawn, job)
    with client:
        left = psutil.Process(pid)
        region.mia.cancel(job)
        region.mia.wait(job, timeout_s=60)
        assert (is_gone(left), client.wait(60), b"the run has ended" in client.stderr.read()) == (
            True,
            1,
            True,
        )
    with pytest.raises(RefusalError, match="is not running"):
        region.mia.exec(job)


def test_a_revoked_token_and_a_killed_client_lose_their_sessions_and_gpus(region):
    job, second = region.run(), region.issue("mia")
    client, pid = sessions.start_sleeper(
        lambda *words, **how: region.spawn(*words, token=second["token"], **how), job
    )
    with client, sessions.Screen(region.spawn, "submit", "-i", "--name", "left", "--gpus", "1") as screen:
        left = psutil.Process(pid)
        screen.type("echo in-$NODE_RANK\n")
        screen.expect("in-0")
        screen.process.kill()
        region.user.run("token", "revoke", second["id"])
        assert (client.wait(60), b"refused the token" in client.stderr.read()) == (1, True)
    eventually(lambda: is_gone(left))
    assert region.mia.wait(next(region.mia.jobs(name="left")), timeout_s=60).state == "succeeded"
    assert region.mia.job(job).state == "running"


def test_an_interactive_job_runs_its_command_and_gives_back_its_gpus(region):
    words = ("submit", "-i", "--name", "desk", "--gpus", "2", "--gpus-per-worker", "1", "--")
    with region.spawn(*words, "sh", "-c", "echo $WORLD_SIZE; exit 5", **sessions.PIPES) as process:
        assert (process.communicate(timeout=60)[0], process.returncode) == (b"2\n", 5)
    assert [job.state for job in region.mia.jobs(name="desk")] == ["succeeded"]
