"""Mixed versions as real processes. tests/support/deployment.py says what another version is here."""

import pytest

from spanloom_schemas.log.packing import FORMAT_VERSION
from tests.support.deployment import Deployment
from tests.support.up import PATIENCE_S, eventually


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path, silent_after_s=600) as deployment:
        yield deployment


def hand_over(old, new):
    old.terminate()
    old.wait(PATIENCE_S)
    eventually(new.api.leads)
    return new


def upgraded_gateway(deployment, url):
    """Returns a gateway that knows format 2, and leads a log of format 1."""
    return hand_over(deployment.gateway(url, version=1), deployment.gateway(url, version=2))


def run_a_job(gateway, name):
    gateway.api.wait_for(gateway.api.submit(name, command=["true"]), "succeeded")


def formats(gateway):
    return [body["format"] for body in gateway.api.records()]


def wait_until_alone(gateway, edge_formats):
    def is_alone():
        processes = gateway.api.get("/v1/gateways")
        return (len(processes["gateways"]), [edge["format"] for edge in processes["edges"]]) == (
            1,
            edge_formats,
        )

    eventually(is_alone)


def test_a_new_log_begins_at_the_newest_format(nats_server, deployment):
    gateway = deployment.gateway(nats_server.url)
    assert set(formats(gateway)) == {FORMAT_VERSION}
    assert not deployment.user.json("finalise")["changed"]


def test_up_finalises_an_older_log_by_itself(nats_server, deployment):
    user, old = deployment.user, deployment.gateway(nats_server.url, version=1)
    waiting = old.api.submit("from before", command=["true"])
    old.terminate()
    old.wait(PATIENCE_S)
    del user.env["SPANLOOM_URL"], user.env["SPANLOOM_TOKEN"]
    user.up("region.json", "--data", "data", "--nats-url", nats_server.url)
    user.wait_for(waiting, "succeeded")
    assert user.json("gateways")["format"] == FORMAT_VERSION


def test_an_upgrade_can_be_rolled_back_until_it_is_finalised(nats_server, deployment):
    url, user = nats_server.url, deployment.user
    for hall in "ab":
        deployment.edge(url, hall, version=1)
    old = deployment.gateway(url, version=1)
    steady = old.api.submit("steady", command=["sleep", "900"])
    runs = old.api.wait_for(steady, "running")["runs"]
    assert user.json("finalise") == {"format": 1, "changed": False, "warnings": []}

    new = deployment.gateway(url, version=2)
    assert f":{old.pid}:" in user.run("finalise", status=1).stderr
    run_a_job(new, "through a newer follower")
    run_a_job(hand_over(old, new), "under a newer leader")
    old = hand_over(new, deployment.gateway(url, version=1))
    run_a_job(old, "rolled back")
    assert set(formats(old)) == {1}

    new = hand_over(old, deployment.gateway(url, version=2))
    wait_until_alone(new, [1, 1])
    assert "now written in format 2" in user.run("finalise").stdout
    run_a_job(new, "with edges one version behind")
    assert formats(new)[-1] == 2
    assert new.api.wait_for(steady, "running")["runs"] == runs

    too_old = deployment.start_gateway(url, version=1)
    assert too_old.wait(PATIENCE_S) == 1
    assert "upgrade Spanloom" in too_old.log.read_text()


def test_an_edge_two_versions_behind_holds_an_upgrade_back(nats_server, deployment):
    url, user = nats_server.url, deployment.user
    behind = deployment.edge(url, "a", version=1)
    deployment.edge(url, "b", version=1)
    gateway = upgraded_gateway(deployment, url)
    wait_until_alone(gateway, [1, 1])
    assert user.json("finalise")["format"] == 2

    behind.terminate()
    behind.wait(PATIENCE_S)
    deployment.edge(url, "a", version=2)
    gateway = hand_over(gateway, deployment.gateway(url, version=3))
    wait_until_alone(gateway, [2, 1])
    refusal = user.run("finalise", status=1).stderr
    assert "format 3 cannot be finalised: the edge of b writes format 1." in refusal
    gateway.api.wait_for(gateway.api.submit("newer edge", clusters=["a"], command=["true"]), "succeeded")
    assert max(formats(gateway)) == 2


def test_an_edge_that_is_upgraded_before_the_log_is_finalised_is_refused(nats_server, deployment):
    url, user = nats_server.url, deployment.user
    gateway = upgraded_gateway(deployment, url)
    deployment.edge(url, "b", version=1)
    early = deployment.edge(url, "a", version=2)
    assert early.wait(PATIENCE_S) == 2
    assert "run `spanloom finalise` first" in early.log.read_text()
    assert not gateway.api.until(200, "POST", "/v1/plans", {"name": "j", "gpus": 1, "clusters": ["a"]})[
        "fits"
    ]

    wait_until_alone(gateway, [2, 1])
    assert user.json("finalise")["format"] == 2
    deployment.edge(url, "a", version=2)
    gateway.api.wait_for(gateway.api.submit("j", clusters=["a"], command=["true"]), "succeeded")


def test_an_old_gateway_does_not_lead_a_log_whose_last_record_finalises(nats_server, tmp_path):
    with Deployment(tmp_path, silent_after_s=0.1) as deployment:
        new = upgraded_gateway(deployment, nats_server.url)
        wait_until_alone(new, [None, None])
        eventually(lambda: all(edge["silent"] for edge in new.api.get("/v1/gateways")["edges"]))
        assert len(deployment.user.json("finalise")["warnings"]) == 2
        assert set(formats(new)) == {1}
        new.kill()
        old = deployment.start_gateway(nats_server.url, version=1)
        assert old.wait(PATIENCE_S) == 1
        assert "finalised at format 2" in old.log.read_text()
