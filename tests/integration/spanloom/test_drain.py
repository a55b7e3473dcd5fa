"""`drain` and `undrain` against a running region."""

from tests.support.up import eventually

RACKS = [{"names": f"{rack}n[0-1]", "profile": "hgx-h100", "at": {"rack": rack}} for rack in ("r0", "r1")]
REGION = {"region": "small", "clusters": [{"name": "hall", "levels": ["rack"], "nodes": RACKS}]}
REGION["tenants"] = [{"name": "default", "floor": {"gpus": 8}}]


def nodes_of(user, job):
    record = user.wait_for(job, "running")
    return [run["workers"][0]["node"] for run in record["runs"]], record["runs"][0]["ended_by"]


def test_drains_move_jobs_and_undrains_give_the_nodes_back(user):
    user.up(user.write("region.json", REGION), "--data", "data")
    user.submit(name="mobile", gpus=8, checkpoint_grace_s=0)
    (first,), _ = nodes_of(user, "mobile")
    rack = first[:2]

    left = user.json("drain", "hall", "--domain", rack, "--wait-s", 100)
    assert left == {"cluster": "hall", "nodes": [f"{rack}n0", f"{rack}n1"], "jobs": []}
    (_, second), ended_by = nodes_of(user, "mobile")
    assert (second.startswith(rack), ended_by) == (False, "migrated")

    user.submit(name="fixed", gpus=8, preemptible=False)
    (pinned,), _ = nodes_of(user, "fixed")
    waited = user.run("drain", "hall", "--all", "--wait-s", 0, status=1)
    assert "stays until it ends or is cancelled" in waited.stdout
    user.wait_for("mobile", "queued")
    eventually(lambda: [job["name"] for job in user.json("drained", "hall")["jobs"]] == ["fixed"])
    assert nodes_of(user, "fixed") == ([pinned], None)

    assert len(user.json("undrain", "hall", f"{rack}n[0-1]")["nodes"]) == 2
    assert nodes_of(user, "mobile")[0][-1].startswith(rack)

    assert "the nearest is 'hall'" in user.run("drain", "hal", "--all", status=1).stderr
    assert "unknown node 'r9n0'" in user.run("drain", "hall", "r9n0", status=1).stderr
    assert "--all" in user.run("drain", "hall", status=2).stderr
    assert user.run("undrain", "hall", "--all").stdout == "No node of hall is drained.\n"
