"""`exec` and `submit --interactive`, through the real API server."""

import psutil
import pytest

from tests.support import sessions
from tests.support.kube import ControlPlane
from tests.support.kube_jobs import python
from tests.support.kube_region import eventually
from tests.support.up import is_gone


@pytest.fixture(autouse=True)
def _reachable_kubelet(region):
    if not isinstance(region.a.cluster, ControlPlane):
        pytest.skip("an API server in a container cannot reach the stand-in kubelet on loopback")


def test_exec_with_pipes_and_with_a_terminal_leaves_nothing_behind(region, tmp_path):
    job = region.submit(**python(tmp_path, "wait_for('never')", gpus=16))
    region.wait_for(job, "running")
    sessions.check_pipes(region.spawn, job)
    sessions.check_terminal(region.spawn, job)
    client, pid = sessions.start_sleeper(region.spawn, job)
    with client:
        left = psutil.Process(pid)
        client.terminate()
    eventually(lambda: is_gone(left))


def test_an_interactive_job_ends_with_its_shell(region):
    options = ("--name", "desk", "--gpus", "16", "--image", "any")
    with sessions.Screen(region.spawn, "submit", "--interactive", *options) as screen:
        screen.type("echo in-$NODE_RANK; exit 4\n")
        screen.expect("in-0")
        assert screen.process.wait(60) == 4
    assert [job["state"] for job in region.api.call("GET", "/v1/jobs?name=desk")["jobs"]] == ["succeeded"]
