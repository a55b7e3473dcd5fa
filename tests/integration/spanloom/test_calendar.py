"""`calendar` against a running region."""

from tests.support.up import eventually

NODES = [{"names": "n[0-1]", "profile": "hgx-h100", "at": {"rack": "r0"}}]
REGION = {"region": "small", "clusters": [{"name": "hall", "levels": ["rack"], "nodes": NODES}]}
REGION["tenants"] = [{"name": "lab"}, {"name": "guest"}]


def test_a_booking_takes_its_nodes_on_time_and_maintenance_comes_and_goes(user):
    user.up(user.write("region.json", REGION), "--data", "data")
    user.submit(name="filler", tenant="lab", gpus=16, checkpoint_grace_s=0)
    user.wait_for("filler", "running")
    book = ("calendar", "book", "launch", "--tenant", "guest", "--gpus", 16, "--for", "1h", "--from")
    assert "its zone" in user.run(*book, "2030-01-31 09:00", status=2).stderr
    assert user.json(*book, "+2s")["nodes"] == {"hall": ["n0", "n1"]}
    eventually(lambda: "active" in user.run("calendar", "list").stdout)
    assert user.wait_for("filler", "queued")["reason"]["code"] == "behind_calendar"
    user.submit(name="big", tenant="guest", gpus=16, checkpoint_grace_s=0)
    user.wait_for("big", "running")

    maintain = ("calendar", "maintain", "firmware", "hall", "n0", "--from", "now", "--for", "10m")
    assert "booking launch has some of these nodes" in user.run(*maintain, status=1).stderr
    assert user.run("calendar", "cancel", "launch").stdout == "Cancelled booking launch.\n"
    user.run(*maintain)
    user.wait_for("big", "queued")
    assert "the nearest is 'firmware'" in user.run("calendar", "cancel", "firmwar", status=1).stderr
    user.run("calendar", "cancel", "firmware")
    assert user.json("calendar", "list") == {"entries": []}
    eventually(lambda: "running" in [job["state"] for job in user.json("jobs")["jobs"]])
