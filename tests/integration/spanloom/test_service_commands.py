"""The shipped service, run from the command line as its manual does."""

import shutil

import pytest

from tests.support.serving import get
from tests.support.up import EXAMPLES, TWO_HALLS, User


@pytest.fixture
def user(tmp_path):
    for name in ("chat.yaml", "serve.py"):
        shutil.copy(EXAMPLES / "serving" / name, tmp_path)
    user = User(tmp_path)
    try:
        user.up(user.write("region.json", TWO_HALLS))
        yield user
    finally:
        user.close()


def answers(user):
    listed = user.json("endpoints", "chat")["endpoints"]
    return sorted(get(each["address"], each["ports"]["http"])[1].split()[0] for each in listed)


def test_the_example_is_scaled_and_updated_and_outlives_a_broken_update(user):
    user.run("submit", "chat.yaml")
    assert "3 replicas wanted, 3 running, 3 ready" in user.run("scale", "chat", 3, "--wait").stdout
    assert answers(user) == ["hello"] * 3

    assert user.json("scale", "chat", 1)["replicas"] == 1
    assert user.json("update", "chat", "--env", "GREETING=private", "--wait")["serving"]["revision"] == 2
    assert answers(user) == ["private"]

    impatient = user.write("change.json", {"rollout": {"ready_within_s": 1, "settle_s": 0}})
    halted = user.run("update", "chat", "--file", impatient, "--wait", "--", "sleep", "600", status=1)
    assert "revision 3 is halted" in halted.stdout
    assert "env" in user.run("update", "chat", "--env", "=nameless", status=2).stderr
    assert answers(user) == ["private"]

    redacted = user.run("audit", "export", "--redact").stdout
    assert "GREETING" not in redacted
    (user.home / "log.jsonl").write_text(redacted)
    user.run("audit", "verify", "log.jsonl")
