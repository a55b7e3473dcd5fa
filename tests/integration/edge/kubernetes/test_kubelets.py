"""What kubelets and the scheduler do to pods, beyond starting and stopping them when asked."""

import time

import pytest

from tests.support import kube_nodes
from tests.support.kube_jobs import python, sleeper
from tests.support.kube_region import DRA, JOBS, PODS, eventually
from tests.support.nats import free_port

OBEYS = "signal.signal(signal.SIGTERM, lambda *_: sys.exit()); print('up'); wait_for('go')"
SCRATCH = {"volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}}]}


def requests_of(site, job):
    (pod,) = site.pods(job)
    return pod["spec"]["containers"][0]["resources"].get("requests", {})


def test_a_clean_exit_for_a_storage_limit_is_a_failure_and_any_other_a_success(region, tmp_path):
    full, fine = (
        region.submit(**python(tmp_path, OBEYS, gpus=1, template={"spec": SCRATCH}, clusters=[c]))
        for c in "ab"
    )
    region.wait_for(full, "running")
    log = region.a.cluster.folder / "kubelet" / f"{region.a.pods(full)[0]['metadata']['name']}.log"
    eventually(lambda: log.read_text())
    region.a.kubelet.overflow(log.stem)
    assert "Evicted: Usage of EmptyDir" in region.wait_for(full, "failed")["reason"]["message"]
    (tmp_path / "go").touch()
    region.wait_for(fine, "succeeded")


def test_a_clean_exit_at_the_pods_deadline_is_a_failure(region, tmp_path):
    job = region.submit(**python(tmp_path, OBEYS, gpus=1, template={"spec": {"activeDeadlineSeconds": 3}}))
    assert "DeadlineExceeded" in region.wait_for(job, "failed")["reason"]["message"]


def test_a_pods_first_grace_is_its_last_and_ends_before_the_job_could_start_elsewhere(region, tmp_path):
    script = "signal.signal(signal.SIGTERM, lambda *_: say('term')); say('up'); wait_for('go')"
    job = region.submit(
        **python(tmp_path, script, gpus=8, clusters=["a"], checkpoint_grace_s=800, lost_after_s=200)
    )
    eventually((tmp_path / "up").exists)
    region.wait_for(job, "running")
    region.api.call("PATCH", f"/v1/jobs/{job}", {"suspended": True})
    eventually((tmp_path / "term").exists)
    region.api.call("DELETE", f"/v1/jobs/{job}")
    region.wait_for(region.submit(**sleeper(gpus=8, clusters=["a"])), "running")
    (pod,) = region.a.pods(job)
    assert 60 < pod["metadata"]["deletionGracePeriodSeconds"] <= 180
    assert region.job(job)["state"] == "stopping"
    (tmp_path / "go").touch()


def test_a_throttled_pull_has_the_whole_start_timeout(region):
    region.a.kubelet.pulls.clear()
    job = region.submit(**sleeper(gpus=1, clusters=["a"], image="throttled"))
    eventually(lambda: [pod for pod in region.a.pods(job) if pod["status"].get("containerStatuses")])
    time.sleep(3)  # well past `pull_timeout_s`
    region.a.kubelet.pulls.set()
    assert len(region.wait_for(job, "running")["runs"]) == 1


def test_a_taken_host_port_sends_a_job_to_another_node_at_no_cost(region):
    spec = {"hostNetwork": True, "containers": [{"name": "main", "ports": [{"containerPort": free_port()}]}]}
    jobs = [region.submit(**sleeper(gpus=1, clusters=["a"], template={"spec": spec})) for _ in range(2)]
    assert {region.wait_for(job, "running")["runs"][-1]["workers"][0]["node"] for job in jobs} == {"a0", "a1"}
    packed = region.submit(
        **sleeper(gpus=2, gpus_per_worker=1, within="node", clusters=["b"], template={"spec": spec})
    )
    assert region.wait_for(packed, "failed")["reason"]["code"] == "port_clash"


def test_a_worker_has_its_share_of_the_node_until_a_booked_one_needs_the_room(region):
    jobs = [region.submit(**sleeper(gpus=8, clusters=["a"])) for _ in range(2)]
    for job in jobs:
        region.wait_for(job, "running")
    assert requests_of(region.a, jobs[0])["cpu"] == "57600m"
    wide = region.submit(**sleeper(gpus=0, workers=2, clusters=["a"], per_worker={"cpus": 48}))
    assert len(region.wait_for(wide, "running")["runs"]) == 1
    assert [requests_of(region.a, job)["cpu"] for job in jobs] == ["16", "16"]


def test_a_namespace_whose_limits_refuse_the_share_still_runs_the_job(region):
    ranges = f"/api/v1/namespaces/{JOBS}/limitranges"
    limits = [{"type": "Container", "default": {"cpu": "2"}}]
    region.a.make(ranges, {"metadata": {"name": "small"}, "spec": {"limits": limits}})
    job = region.submit(**sleeper(gpus=8, clusters=["a"]))
    region.wait_for(job, "running")
    assert requests_of(region.a, job)["cpu"] == "2"
    region.a.remove(f"{ranges}/small")


def test_the_overhead_that_a_runtime_class_adds_is_kept_from_other_jobs(region):
    heavy = {"metadata": {"name": "heavy"}, "handler": "runc", "overhead": {"podFixed": {"cpu": "20"}}}
    region.a.make("/apis/node.k8s.io/v1/runtimeclasses", heavy)
    rest = {"gpus": 0, "workers": 2, "clusters": ["a"], "per_worker": {"cpus": 50}}
    assert region.fits(**rest)
    job = sleeper(
        gpus=1, clusters=["a"], per_worker={"cpus": 4}, template={"spec": {"runtimeClassName": "heavy"}}
    )
    region.wait_for(region.submit(**job), "running")
    eventually(lambda: not region.fits(**rest))


def test_a_node_that_offers_seven_of_its_gpus_runs_seven(region):
    def offer(gpus):
        change = {"status": {"allocatable": {"nvidia.com/gpu": str(gpus)}}}
        region.a.api.call("PATCH", "/api/v1/nodes/a0/status", change)

    offer(7)
    try:
        eventually(lambda: not region.fits(gpus=32))
        region.wait_for(region.submit(**sleeper(gpus=15, gpus_per_worker=1, clusters=["a"])), "running")
        assert not region.fits(gpus=1, clusters=["a"])
    finally:
        offer(8)


@pytest.fixture
def nvlink_rack(region):
    """Cluster `b` as one clique, with the CRD and the ResourceSlices of NVIDIA's driver for it."""
    site, group = region.b, "resource.nvidia.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": "ComputeDomain", "plural": "computedomains"},
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
    }
    crd = {"metadata": {"name": f"computedomains.{group}"}, "spec": definition}
    site.make("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
    for node in ("b0", "b1"):
        site.make(f"{DRA}/resourceslices", kube_nodes.channel_slice(node))

    def label(clique):
        reports = len(region.events("inventory.reported"))
        for node in ("b0", "b1"):
            site.api.call(
                "PATCH", f"/api/v1/nodes/{node}", {"metadata": {"labels": {"nvidia.com/gpu.clique": clique}}}
            )
        eventually(lambda: len(region.events("inventory.reported")) > reports)
        eventually(lambda: region.fits(gpus=16, within="island", clusters=["b"]) == bool(clique))

    label("a1b2.1")
    yield f"/apis/{group}/v1beta1/namespaces/{JOBS}/computedomains"
    label(None)


def test_a_part_that_spans_a_clique_has_a_compute_domain_for_as_long_as_it_lasts(region, nvlink_rack):
    site = region.b
    job = region.submit(**sleeper(gpus=16, clusters=["b"]))
    (domain,) = eventually(lambda: region.events("part.held", job) and site.api.items(nvlink_rack))
    template = domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
    claims = [
        pod["spec"]["resourceClaims"][1]["resourceClaimTemplateName"]
        for pod in site.api.items(f"{PODS}?labelSelector=spanloom.io/job%3D{job}")
    ]
    assert (domain["spec"]["numNodes"], claims) == (2, [template] * 2)

    # The driver's controller would make these two.
    site.make(f"{DRA}/deviceclasses", kube_nodes.device_class(kube_nodes.IMEX_DRIVER))
    request = {"name": "channel", "exactly": {"deviceClassName": kube_nodes.IMEX_DRIVER}}
    made = {"metadata": {"name": template}, "spec": {"spec": {"devices": {"requests": [request]}}}}
    site.make(f"{DRA}/namespaces/{JOBS}/resourceclaimtemplates", made)
    region.wait_for(job, "running")
    region.cancel(job)
    assert site.api.items(nvlink_rack) == []
