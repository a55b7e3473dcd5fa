"""A launcher with no GPUs beside a worker with eight, each with its own node selector."""

import json

import pytest


def role(name, node, command, **keys):
    container = {"name": "main", "image": "example.org/main:1", "command": command}
    spec = {"containers": [container], "nodeSelector": {"shelf": node[-1]}}
    return {"name": name, "workers": 1, "template": {"spec": spec}} | keys


@pytest.mark.parametrize("nodes", [("b0", "b1"), ("b1", "b0")])
def test_each_role_gets_its_own_nodes_and_the_launchers_exit_ends_the_job(region, tmp_path, nodes):
    roles = [
        role("launcher", nodes[0], ["sleep", "3"], gpus_per_worker=0, per_worker={"cpus": 1}, ends_job=True),
        role("worker", nodes[1], ["sleep", "1000"], gpus_per_worker=8),
    ]
    (tmp_path / "job.json").write_text(
        json.dumps({"name": "mpi", "gpus": 8, "clusters": ["b"], "roles": roles})
    )
    with region.command("submit", str(tmp_path / "job.json"), "--wait", "--json") as command:
        (run,) = json.load(command.stdout)["runs"]
    assert run["ended_by"] == "finished"
    assert [(each["node"], len(each["gpus"])) for each in run["workers"]] == [(nodes[0], 0), (nodes[1], 8)]
    assert not region.b.pods()
