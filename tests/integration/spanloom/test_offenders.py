"""`health` and `trust` against a running region."""

from tests.support.up import eventually

NODES = [{"names": "n[0-3]", "profile": "hgx-h100", "at": {"rack": "r0"}}]
REGION = {"region": "small", "clusters": [{"name": "hall", "levels": ["rack"], "nodes": NODES}]}


def test_a_node_on_which_two_jobs_crash_first_is_listed_until_it_is_trusted(user):
    user.up(user.write("region.json", REGION), "--data", "data")

    def crash(name, gpus, worker):
        user.submit(
            name=name, gpus=gpus, command=["sh", "-c", f"[ $NODE_RANK != {worker} ] && exec sleep 60"]
        )
        return user.wait_for(name, "failed")["runs"][0]["workers"][worker]["node"]

    node = crash("one", 32, 2)
    user.submit(name="neighbour", gpus=8)
    user.wait_for("neighbour", "running")
    assert crash("other", 24, 1) == node
    eventually(lambda: user.json("health")["offenders"])
    (offender,) = user.json("health")["offenders"]
    assert (offender["node"], offender["standing"]) == (node, "suspect")
    assert "crash in other" in user.run("health").stdout

    assert user.json("trust", "hall", node)["standing"] == "trusted"
    assert user.json("health")["offenders"] == []
    assert "unknown node 'n9'" in user.run("trust", "hall", "n9", status=1).stderr
