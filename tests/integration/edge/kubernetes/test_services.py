"""Replicas as pods behind a Service."""

from urllib.parse import quote

from tests.support.kube_region import PODS, SERVICES, eventually
from tests.support.serving import listed, play_a_day, service


def behind_the_service(site):
    """Whom ingress would reach. Kubernetes' own controller refuses to list loopback addresses."""
    endpoints = []
    for spec in (
        each["spec"] for each in site.api.items(f"{SERVICES}?fieldSelector=metadata.name=chat-serve")
    ):
        selector = ",".join(f"{key}={value}" for key, value in spec["selector"].items())
        for pod in site.api.items(f"{PODS}?labelSelector={quote(selector)}"):
            conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
            if conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]:
                ports = {
                    each["name"]: each["containerPort"] for each in pod["spec"]["containers"][0]["ports"]
                }
                endpoints.append((pod["status"]["podIP"], ports[spec["ports"][0]["targetPort"]]))
    return endpoints


def test_no_request_fails_through_a_surge_a_rolling_update_and_a_scale_down(region, tmp_path):
    def by_ingress():
        # Twice over, or the replicas could move from the cluster not yet read to the one read already.
        return [endpoint for site in (region.a, region.b, region.a) for endpoint in behind_the_service(site)]

    play_a_day(region.api, tmp_path, by_ingress)


def test_only_a_ready_leader_serves_and_it_outlives_its_edge(region, tmp_path):
    job = region.submit(**service(tmp_path, gpus=16, clusters=["a"]))
    endpoints = eventually(lambda: listed(region.api, job))
    (leader,) = (pod for pod in region.a.pods() if pod["metadata"]["labels"]["spanloom.io/worker"] == "0")
    assert endpoints == behind_the_service(region.a) == [(leader["status"]["podIP"], 8000)]
    made = region.a.api.call("PATCH", f"{SERVICES}/chat-serve", {"spec": {"sessionAffinity": "ClientIP"}})

    region.a.edge.kill()
    (tmp_path / "sick").touch()
    eventually(lambda: not behind_the_service(region.a))
    region.a.start_edge()
    eventually(lambda: not listed(region.api, job))
    (tmp_path / "sick").unlink()
    assert eventually(lambda: listed(region.api, job)) == endpoints
    assert region.a.api.call("GET", f"{SERVICES}/chat-serve") == made


def test_someone_elses_service_is_left_alone_and_the_replica_says_so(region, tmp_path):
    theirs = {"metadata": {"name": "chat-serve"}, "spec": {"ports": [{"port": 80}]}}
    made = region.a.api.call("POST", SERVICES, theirs)
    region.submit(**service(tmp_path, clusters=["a"]))
    refusal = eventually(
        lambda: [e for e in region.events("part.refused") if e["reason"]["code"] == "name_taken"]
    )
    assert "spanloom-test-jobs/chat-serve already exists" in refusal[0]["reason"]["message"]
    assert (region.a.pods(), region.a.api.call("GET", f"{SERVICES}/chat-serve")) == ([], made)
    region.a.remove(f"{SERVICES}/chat-serve")
