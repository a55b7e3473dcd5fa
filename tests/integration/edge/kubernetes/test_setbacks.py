"""Whatever goes wrong in one cluster, no partial gang and no stray pod is left in either."""

import signal

import pytest

from tests.support import kube_nodes
from tests.support.kube import ApiError
from tests.support.kube_jobs import python, sleeper
from tests.support.kube_region import DRA, JOBS, OTHERS, PODS, eventually

FOREIGN_PODS = f"/api/v1/namespaces/{OTHERS}/pods"


def held_in_a_only(region, **job):
    region.b.edge.process.send_signal(signal.SIGSTOP)
    job = region.submit(**sleeper(gpus=32, **job))
    eventually(lambda: region.events("part.held", job))
    assert len(region.a.gated(job)) == 2
    return job


def foreign_pod(node, gpus, command):
    container = {
        "name": "c",
        "image": "theirs",
        "command": command,
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
    }
    spec = {"nodeName": node, "containers": [container], "tolerations": [kube_nodes.TAINT]}
    return {"metadata": {"name": "theirs"}, "spec": spec}


def refusal_of_a_pod(site):
    pod = {"metadata": {"name": "probe"}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
    try:
        site.api.call("POST", f"{PODS}?dryRun=All", pod)
    except ApiError as error:
        return str(error)
    return ""


def test_a_quota_in_one_cluster_undoes_the_hold_in_the_other(region):
    quotas = f"/api/v1/namespaces/{JOBS}/resourcequotas"
    region.b.make(quotas, {"metadata": {"name": "one"}, "spec": {"hard": {"pods": "1"}}})
    eventually(lambda: region.b.api.call("GET", f"{quotas}/one")["status"])
    job = held_in_a_only(region)
    region.b.edge.process.send_signal(signal.SIGCONT)

    reason = eventually(
        lambda: (r := region.job(job)["reason"]) and "exceeded quota: one" in r["message"] and r
    )
    assert "b refused its part" in reason["message"]
    eventually(lambda: all(site.is_clean() for site in region.sites))
    assert region.job(job)["runs"] == []

    region.b.remove(f"{quotas}/one")
    region.wait_for(job, "running")


def test_admission_in_one_cluster_fails_the_job_with_its_words(region):
    path, level = f"/api/v1/namespaces/{JOBS}", "pod-security.kubernetes.io/enforce"
    region.b.api.call("PATCH", path, {"metadata": {"labels": {level: "restricted"}}})
    try:
        eventually(lambda: "PodSecurity" in refusal_of_a_pod(region.b))
        job = held_in_a_only(region)
        region.b.edge.process.send_signal(signal.SIGCONT)
        reason = region.wait_for(job, "failed")["reason"]
    finally:
        region.b.api.call("PATCH", path, {"metadata": {"labels": {level: None}}})
        eventually(lambda: not refusal_of_a_pod(region.b))
    assert (reason["code"], "violates PodSecurity" in reason["message"]) == ("admission_denied", True)


@pytest.mark.parametrize(
    ("override", "code", "words"),
    [
        ({"image": "missing"}, "worker_failed", "cannot pull its image: ErrImagePull: manifest unknown"),
        ({"image": "unready"}, "worker_failed", "never became ready"),
        ({"env": {"A": {"secret": "none", "key": "k"}}}, "worker_failed", "CreateContainerConfigError"),
        ({"template": {"spec": {"hostPID": True}}}, "template_forbidden", "spec.hostPID"),
        ({"template": {"spec": {"dnsPolicy": "private"}}}, "invalid_pod", "spec.dnsPolicy"),
        ({"template": {"spec": {"volums": []}}}, "invalid_pod", 'unknown field "spec.volums"'),
    ],
)
def test_a_part_that_cannot_start_stops_the_gang_everywhere(region, override, code, words):
    job = region.submit(**sleeper(gpus=32, per_cluster={"b": override}))
    reason = region.wait_for(job, "failed")["reason"]
    assert (reason["code"], words in reason["message"]) == (code, True), reason
    assert "private" not in reason["message"]


def test_a_worker_that_fails_takes_its_gang_with_it(region, tmp_path):
    job = region.submit(**python(tmp_path, "meet(); sys.exit(3) if rank == 3 else time.sleep(300)", gpus=32))
    record = region.wait_for(job, "failed")
    assert "worker 3 exited with code 3" in record["reason"]["message"]
    assert record["runs"][0]["workers"][3]["exit_code"] == 3


def test_a_foreign_pod_that_takes_a_held_node_keeps_it_until_it_is_gone(region, tmp_path):
    job = held_in_a_only(region)
    stubborn = f"trap '' TERM; touch {tmp_path}/up; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    region.a.make(FOREIGN_PODS, foreign_pod("a1", 1, ["sh", "-c", stubborn]))
    (aborted,) = eventually(lambda: region.events("gang.aborted", job))
    assert "node a1 has too little nvidia.com/gpu left" in aborted["reason"]["message"]
    region.b.edge.process.send_signal(signal.SIGCONT)
    eventually(lambda: not region.a.pods() and region.b.is_clean() and (tmp_path / "up").exists())

    region.a.api.call("DELETE", f"{FOREIGN_PODS}/theirs", {"gracePeriodSeconds": 300})
    region.api.call("PATCH", f"/v1/jobs/{job}", {"suspended": True})
    small = region.submit(**sleeper(gpus=15, gpus_per_worker=1, clusters=["a"]))
    region.wait_for(small, "running")
    assert not region.fits(gpus=1, clusters=["a"]), "a terminating pod still has its GPU"
    region.cancel(small)

    (tmp_path / "go").touch()
    region.api.call("PATCH", f"/v1/jobs/{job}", {"suspended": False})
    assert len(region.wait_for(job, "running")["runs"]) == 1


def test_gpus_in_a_foreign_claim_are_left_alone(region):
    selector = {
        "cel": {"expression": f'device.attributes["gpu.nvidia.com"].uuid == "{kube_nodes.uuid("b0", 2)}"'}
    }
    request = {"name": "gpu", "exactly": {"deviceClassName": kube_nodes.GPU_DRIVER, "selectors": [selector]}}
    claims = f"{DRA}/namespaces/{OTHERS}/resourceclaims"
    region.b.make(claims, {"metadata": {"name": "theirs"}, "spec": {"devices": {"requests": [request]}}})
    pod = foreign_pod(None, 0, None)
    pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": "theirs"}]
    region.b.make(FOREIGN_PODS, pod)
    eventually(lambda: not region.fits(gpus=16, clusters=["b"]))

    job = region.submit(**sleeper(gpus=15, gpus_per_worker=1, clusters=["b"]))
    workers = region.wait_for(job, "running")["runs"][0]["workers"]
    everything = {kube_nodes.uuid(node, gpu) for node in ("b0", "b1") for gpu in range(8)}
    assert everything - {worker["gpu_uuids"][0] for worker in workers} == {kube_nodes.uuid("b0", 2)}
    region.b.remove(f"{FOREIGN_PODS}/theirs")
    region.b.remove(f"{claims}/theirs")


def test_a_pod_deleted_by_hand_restarts_the_whole_gang(region, tmp_path):
    script = "signal.signal(signal.SIGTERM, lambda *_: sys.exit()); say(f'up{rank}'); time.sleep(300)"
    job = region.submit(**python(tmp_path, script, gpus=32))
    region.wait_for(job, "running")
    eventually(lambda: len(list(tmp_path.glob("up*"))) == 4)
    before = {pod["metadata"]["name"] for site in region.sites for pod in site.pods(job)}
    region.b.remove(f"{PODS}/{region.b.pods(job)[0]['metadata']['name']}")

    first, _ = region.wait_for(job, "running", runs=2)["runs"]
    assert (first["ended_by"], "which was deleted" in first["reason"]["message"]) == ("fault", True)
    after = {pod["metadata"]["name"] for site in region.sites for pod in site.pods(job)}
    assert (len(after), after & before) == (4, set())
    assert region.a.kubelet.running() | region.b.kubelet.running() == after


def test_a_blip_of_a_node_and_its_driver_stops_nothing_and_books_nothing_twice(region):
    job = region.submit(**sleeper(gpus=4, clusters=["b"]))
    (worker,) = region.wait_for(job, "running")["runs"][0]["workers"]
    node, slices = worker["node"], kube_nodes.slices(worker["node"])
    twelve = {"gpus": 12, "gpus_per_worker": 4, "clusters": ["b"]}
    region.b.set_ready(node, "Unknown")
    for each in slices:
        region.b.remove(f"{DRA}/resourceslices/{each['metadata']['name']}")
    eventually(lambda: not region.fits(**twelve))
    region.b.set_ready(node, "True")
    for each in slices:
        region.b.api.call("POST", f"{DRA}/resourceslices", each)

    others = region.wait_for(region.submit(**sleeper(**twelve)), "running")["runs"][0]["workers"]
    assert len({uuid for each in (worker, *others) for uuid in each["gpu_uuids"]}) == 16
    assert [run["ended_by"] for run in region.job(job)["runs"]] == [None]


def test_a_gang_leaves_a_dead_node_whose_gpus_stay_taken_until_its_pod_is_gone(region):
    site = region.a
    site.edge.stop()
    site.start_edge(not_ready_s=1)
    job = region.submit(**sleeper(gpus=8, clusters=["a"], lost_after_s=3600))
    node = region.wait_for(job, "running")["runs"][0]["workers"][0]["node"]
    site.kubelet.dead_nodes.add(node)
    site.set_ready(node, "Unknown")
    first, second = region.wait_for(job, "running", runs=2)["runs"]
    assert (first["ended_by"], second["workers"][0]["node"] != node) == ("fault", True)

    def last_word():
        said = [each for event in region.events("nodes.restricted") for each in event["restrictions"]]
        return [each for each in said if each["node"] == node][-1]

    site.set_ready(node, "True")
    eventually(lambda: (last_word().get("closed"), last_word().get("foreign_gpus")) == (None, list(range(8))))
    site.kubelet.dead_nodes.clear()
    eventually(lambda: region.fits(gpus=8, clusters=["a"]))
    site.edge.stop()


def test_a_dead_node_costs_no_retry_although_a_peer_crashes_before_it_is_noticed(region, tmp_path):
    site = region.a
    site.edge.stop()
    site.start_edge(not_ready_s=3600)
    script = "wait_for('crash'); sys.exit(1) if (rank, attempt) == (0, '1') else time.sleep(300)"
    job = region.submit(**python(tmp_path, script, gpus=16, clusters=["a"]))
    node = region.wait_for(job, "running")["runs"][0]["workers"][1]["node"]
    site.kubelet.dead_nodes.add(node)
    (tmp_path / "crash").touch()
    eventually(lambda: any(pod["metadata"].get("deletionTimestamp") for pod in site.pods(job)))
    site.set_ready(node, "Unknown")
    eventually(lambda: region.job(job)["runs"][0]["ended_by"])
    (first, *_) = region.job(job)["runs"]
    site.kubelet.dead_nodes.clear()
    site.set_ready(node, "True")
    assert (first["ended_by"], first["reason"]["message"]) == (
        "fault",
        f"in a: worker 1 was lost with its node, {node}",
    )
    region.wait_for(job, "running", runs=2)
    site.edge.stop()


@pytest.mark.parametrize(
    "change",
    [{"unschedulable": True}, {"taints": [kube_nodes.TAINT, {"key": "repair", "effect": "NoSchedule"}]}],
)
def test_a_cordon_or_a_taint_keeps_new_work_off_a_node(region, change):
    region.a.api.call("PATCH", "/api/v1/nodes/a0", {"spec": change})
    eventually(lambda: not region.fits(gpus=32))
    job = region.submit(**sleeper(gpus=8, clusters=["a"]))
    assert region.wait_for(job, "running")["runs"][0]["workers"][0]["node"] == "a1"


def test_a_node_that_joins_the_pool_is_used(region):
    region.a.add_node("a2")
    eventually(lambda: region.fits(gpus=40))
    job = region.submit(**sleeper(gpus=24, clusters=["a"]))
    region.wait_for(job, "running")
    region.cancel(job)
    region.a.remove("/api/v1/nodes/a2")
    eventually(lambda: not region.fits(gpus=40))
