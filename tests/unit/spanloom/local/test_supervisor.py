import signal

import pytest

from spanloom.errors import CommandError
from spanloom.local.supervisor import Supervisor


@pytest.fixture
def supervisor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its own handlers
    with (tmp_path / "lock").open("w") as lock:
        yield Supervisor(tmp_path, lock.fileno())


def test_a_child_that_keeps_crashing_is_given_up_with_its_last_words(supervisor, tmp_path):
    with supervisor:
        supervisor.start_stage({"frail": ["sh", "-c", "echo >> starts; echo no disk; exit 3"]}, {})
        with pytest.raises(CommandError, match=r"(?s)frail keeps stopping.*status 3.*no disk"):
            supervisor.keep_running(lambda: None)
    assert (tmp_path / "starts").read_text().count("\n") == 6


def test_stages_stop_in_the_opposite_order(supervisor, tmp_path):
    script = "trap 'echo $0 >> stopped; exit' TERM; touch $0; while :; do sleep 0.05; done"
    with supervisor:
        for name in ("first", "second"):
            supervisor.start_stage({name: ["sh", "-c", script, name]}, {})
            supervisor.wait_until((tmp_path / name).exists, name, within_s=60)
    assert (tmp_path / "stopped").read_text().split() == ["second", "first"]
