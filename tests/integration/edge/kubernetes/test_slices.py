"""Slices' NetworkPolicies, as the API servers hold them. No network plugin enforces them here."""

from tests.support.kube_jobs import sleeper
from tests.support.kube_region import PODS, POLICIES, eventually


def admitted(site):
    (policy,) = site.api.items(POLICIES)
    (rule,) = policy["spec"]["ingress"]
    own, *blocks = rule["from"]
    assert own == {"podSelector": policy["spec"]["podSelector"]}
    return {block["ipBlock"]["cidr"] for block in blocks}


def addresses(site, *jobs):
    return {f"{pod['status']['podIP']}/32" for job in jobs for pod in site.pods(job)}


def test_a_slice_admits_its_own_pods_in_both_clusters_and_no_others(region):
    a, b = region.sites
    lab = region.submit("lab", kind="slice", gpus=24, within="region")
    region.wait_for(lab, "running")
    assert (a.pods(), b.pods(), admitted(a), admitted(b)) == ([], [], set(), set())

    outsider = region.submit(**sleeper(gpus=8))
    wide = region.submit(**sleeper(gpus=24, slice="lab", within="region"))
    for job in (outsider, wide):
        region.wait_for(job, "running")
    eventually(lambda: (admitted(a), admitted(b)) == (addresses(b, wide), addresses(a, wide)))
    for site in region.sites:
        (policy,) = site.api.items(POLICIES)
        ((label, value),) = policy["spec"]["podSelector"]["matchLabels"].items()
        selected = site.api.items(f"{PODS}?labelSelector={label}%3D{value}")
        assert selected == site.pods(wide) != []

    region.cancel(wide)
    eventually(lambda: admitted(a) == admitted(b) == set())
    region.cancel(lab)
    eventually(lambda: not a.api.items(POLICIES) and not b.api.items(POLICIES))


def test_a_slice_is_resized_and_its_edge_restarted_around_a_running_job(region):
    site = region.b
    lab = region.submit("lab", kind="slice", gpus=3, clusters=["b"])
    job = region.submit(**sleeper(gpus=2, slice="lab"))
    region.wait_for(job, "running")
    (pod,), (policy,) = site.pods(), site.api.items(POLICIES)
    assert int(policy["metadata"]["resourceVersion"]) < int(pod["metadata"]["resourceVersion"])

    region.api.call("PATCH", f"/v1/jobs/{lab}", {"gpus": 11})
    region.wait_for(lab, "running", runs=2)
    assert site.api.items(POLICIES) == [policy]

    site.edge.kill()
    site.remove(f"{POLICIES}/{policy['metadata']['name']}")
    site.start_edge()
    assert eventually(lambda: site.api.items(POLICIES))[0]["spec"] == policy["spec"]
    region.wait_for(region.submit(**sleeper(gpus=8, slice="lab")), "running")
    assert (site.pods(job), len(region.job(lab)["runs"])) == ([pod], 2)


def test_no_pod_is_made_while_the_policy_cannot_be(region):
    site, quotas = region.a, PODS.replace("/pods", "/resourcequotas")
    none = {"count/networkpolicies.networking.k8s.io": "0"}
    site.api.call("POST", quotas, {"metadata": {"name": "none"}, "spec": {"hard": none}})
    eventually(lambda: site.api.call("GET", f"{quotas}/none")["status"].get("used"))
    lab = region.submit("lab", kind="slice", gpus=4, clusters=["a"])
    job = region.submit(**sleeper(gpus=2, slice="lab"))
    refusal = eventually(lambda: region.events("part.refused", lab))[0]
    assert "cannot make the NetworkPolicy" in refusal["reason"]["message"]
    assert site.pods() == []
    site.remove(f"{quotas}/none")
    region.wait_for(job, "running")
