"""`spanloom_job` against a stand-in for the edge, whose answers the test chooses."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import spanloom_job
from spanloom_job import Checkpoints
from tests.support.up import eventually


class Edge(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requested = threading.Event()
        self.trouble = None  # a status, or "hang up"
        self.turned_away = []
        self.saved = []
        self.polls = 0


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.polls += 1
        if not self._turn_away():
            self._answer(self.server.requested.wait(0.05))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._turn_away():
            self.server.saved.append(body)
            self._answer(self.server.requested.is_set())

    def _turn_away(self):
        if trouble := self.server.trouble:
            self.server.turned_away.append(self.command)
            if trouble != "hang up":
                self.send_error(trouble)
        return trouble

    def _answer(self, requested):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"requested": requested, "seconds_left": None}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _outside_spanloom(monkeypatch):
    for name in ("SPANLOOM_CHECKPOINT_URL", "SPANLOOM_RESUME_FROM", "RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def edge(monkeypatch):
    with Edge() as edge:
        threading.Thread(target=edge.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("SPANLOOM_CHECKPOINT_URL", f"http://127.0.0.1:{edge.server_port}/checkpoint/x")
        yield edge
        edge.shutdown()


def test_outside_spanloom_it_does_nothing():
    threads = set(threading.enumerate())
    with Checkpoints(agree=pytest.fail) as checkpoints:
        checkpoints.report("/saved/1", 1)
        checkpoints.acknowledge("/saved/2", 2)
        assert (checkpoints.resume_from, checkpoints.requested()) == (None, False)
        assert set(threading.enumerate()) <= threads


def test_it_needs_only_the_standard_library():
    folder = Path(spanloom_job.__file__).parents[1]
    subprocess.run([sys.executable, "-S", "-E", "-c", "import spanloom_job"], cwd=folder, check=True)


def test_it_gives_the_path_to_resume_from(monkeypatch):
    monkeypatch.setenv("SPANLOOM_RESUME_FROM", "/saved/7")
    assert Checkpoints().resume_from == "/saved/7"


def test_it_hears_the_request_and_acknowledges(edge):
    with Checkpoints() as checkpoints:
        checkpoints.report(Path("/saved/1"), 1)
        eventually(lambda: edge.saved)
        assert not checkpoints.requested()
        edge.requested.set()
        eventually(checkpoints.requested)
        checkpoints.acknowledge("/saved/2", 2)
    assert edge.saved == [{"path": "/saved/1", "step": 1}, {"path": "/saved/2", "step": 2, "final": True}]


def test_it_polls_only_from_the_first_time_that_the_job_asks(edge):
    with Checkpoints() as checkpoints:
        for step in (1, 2):
            checkpoints.report("/saved", step)
            eventually(lambda: len(edge.saved) == step)  # noqa: B023
        assert edge.polls == 0
        checkpoints.requested()
        eventually(lambda: edge.polls)


def test_a_last_report_is_delivered_on_the_way_out(edge):
    with Checkpoints() as checkpoints:
        checkpoints.report("/saved/1")
    assert edge.saved == [{"path": "/saved/1", "step": None}]


@pytest.mark.parametrize("trouble", ["hang up", 404, 503])
def test_after_an_outage_it_hears_the_request_and_sends_only_the_newest_report(edge, trouble):
    edge.trouble = trouble
    with Checkpoints() as checkpoints:
        checkpoints.report("/saved/1", 1)
        assert not checkpoints.requested()
        eventually(lambda: {"GET", "POST"} == set(edge.turned_away))
        checkpoints.report("/saved/2", 2)
        edge.trouble = None
        edge.requested.set()
        eventually(checkpoints.requested)
    assert edge.saved[-1]["step"] == 2


def test_an_acknowledgement_outlasts_an_outage_and_no_older_report_follows_it(edge):
    edge.trouble = "hang up"
    with Checkpoints() as checkpoints, ThreadPoolExecutor() as pool:
        checkpoints.report("/saved/1", 1)
        eventually(lambda: "POST" in edge.turned_away)
        acknowledged = pool.submit(checkpoints.acknowledge, "/saved/2", 2)
        eventually(lambda: edge.turned_away.count("POST") > 2)
        edge.trouble = None
        acknowledged.result()
        checkpoints.report("/saved/1", 1)
    assert edge.saved == [{"path": "/saved/2", "step": 2, "final": True}]


def test_a_refused_acknowledgement_raises_and_keeps_the_url_secret(edge):
    edge.trouble = 400
    with Checkpoints() as checkpoints, pytest.raises(OSError, match=r"/saved/2.*400") as raised:
        checkpoints.acknowledge("/saved/2", 2)
    assert "checkpoint/x" not in str(raised.value)


@pytest.mark.parametrize(("secret", "barriers"), [("operator.x", 2), ("x", 1)])
def test_only_under_an_operator_do_the_ranks_meet_again_once_acknowledged(
    edge, monkeypatch, secret, barriers
):
    monkeypatch.setenv("SPANLOOM_CHECKPOINT_URL", f"http://127.0.0.1:{edge.server_port}/checkpoint/{secret}")
    cast = []
    with Checkpoints(agree=cast.append) as checkpoints:
        checkpoints.acknowledge("/saved/1")
    assert len(cast) == barriers


def test_a_rank_that_has_not_heard_stops_when_another_has(edge):
    votes = iter([False, True, True])
    cast = []
    with Checkpoints(agree=lambda heard: cast.append(heard) or next(votes)) as checkpoints:
        assert [checkpoints.requested() for _ in range(3)] == [False, True, True]
        assert cast == [False, False]
        checkpoints.acknowledge("/saved/1")
    assert len(cast) == 3


@pytest.mark.parametrize(("name", "value"), [("RANK", "1"), ("PET_NNODES", "2")])
def test_ranks_or_workers_with_no_way_to_agree_are_told_so(edge, monkeypatch, name, value):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with Checkpoints():  # one process may drive two GPUs
        pass
    monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match="init_process_group"), Checkpoints():
        pass


@pytest.mark.parametrize(("path", "step"), [("", 1), ("/saved", -1)])
def test_a_bad_report_is_refused_even_outside_spanloom(path, step):
    with Checkpoints() as checkpoints, pytest.raises(ValueError, match="a checkpoint's"):
        checkpoints.report(path, step)


def test_steps_are_sent_sparingly_and_the_last_one_at_exit(edge):
    script = "import spanloom_job\nfor step in range(10_001): spanloom_job.step(step)\nraise SystemExit(3)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 3
    assert edge.saved[-1] == {"step": 10_000}
    assert len(edge.saved) < 100


@pytest.mark.parametrize(("number", "error"), [(-1, ValueError), (10**13, ValueError), (1.5, TypeError)])
def test_a_bad_step_is_refused_even_outside_spanloom(number, error):
    with pytest.raises(error):
        spanloom_job.step(number)
