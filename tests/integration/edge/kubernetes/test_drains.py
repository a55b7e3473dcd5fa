"""Nodes that are drained as `kubectl drain` does it, and nodes that cannot be reached."""

import signal

import pytest

from tests.support import kube_nodes
from tests.support.kube import ApiError
from tests.support.kube_jobs import TRAINER, python, sleeper
from tests.support.kube_region import BUDGETS, PODS, eventually

OUT_OF_SERVICE = {"key": "node.kubernetes.io/out-of-service", "value": "nodeshutdown", "effect": "NoExecute"}
SAVES_ON_SIGTERM = """
def save(*_):
    say(f"term{rank}")
    wait_for("saved")
    sys.exit()
signal.signal(signal.SIGTERM, save)
say(f"up{rank}")
time.sleep(300)
"""


def evict(site, pod):
    """Returns whether the pod is evicted or gone, and False if a budget holds that off."""
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    try:
        site.api.call("POST", f"{PODS}/{name}/eviction", eviction)
    except ApiError as error:
        if error.status not in (404, 429):
            raise
        return error.status == 404
    return True


def drain(site, node):
    site.change_node(node, unschedulable=True)
    pods = [pod for pod in site.pods() if pod["spec"].get("nodeName") == node]
    assert all(pod["metadata"]["ownerReferences"][0]["controller"] for pod in pods), "kubectl would refuse"
    eventually(lambda: sum(evict(site, pod) for pod in pods) == len(pods))


def nodes_of(run):
    return {worker["node"] for worker in run["workers"]}


def polling(region, folder, **job):
    job = region.submit(**python(folder, TRAINER, **job))
    (run,) = region.wait_for(job, "running")["runs"]
    eventually(lambda: len(list(folder.glob("polling*"))) == len(run["workers"]))
    eventually(lambda: region.a.api.items(BUDGETS))
    return job, min(nodes_of(run))


def test_a_drain_waits_while_a_gang_in_both_clusters_saves_and_moves(region, tmp_path):
    job, _ = polling(region, tmp_path, gpus=24, gpus_per_worker=8)
    pod = region.a.pods(job)[0]
    assert not evict(region.a, pod)
    drain(region.a, node := pod["spec"]["nodeName"])

    first, second = region.wait_for(job, "succeeded")["runs"]
    assert (first["ended_by"], first["reason"]["code"], node in nodes_of(second)) == (
        "migrated",
        "drained",
        False,
    )
    assert [path.read_text() for path in tmp_path.glob("resumed*")] == ["/ckpt/7"] * 3
    assert not region.events("part.refused", job)


def test_a_job_that_never_polls_outlasts_a_cordon_and_an_eviction_gives_all_of_it_the_grace(region, tmp_path):
    job = region.submit(**python(tmp_path, SAVES_ON_SIGTERM, gpus=16, clusters=["a"], checkpoint_grace_s=200))
    region.wait_for(job, "running")
    eventually(lambda: len(list(tmp_path.glob("up*"))) == 2)
    region.a.change_node("a0", unschedulable=True)
    eventually(lambda: any("closed" in r for r in region.events("nodes.restricted")[-1]["restrictions"]))
    region.wait_for(region.submit(**sleeper(gpus=1)), "running")
    assert (region.job(job)["state"], region.events("part.evicted", job)) == ("running", [])

    drain(region.a, "a0")
    eventually(lambda: len(list(tmp_path.glob("term*"))) == 2)
    assert [100 < pod["metadata"]["deletionGracePeriodSeconds"] <= 200 for pod in region.a.pods(job)] == [
        True
    ] * 2
    (tmp_path / "saved").touch()
    assert region.wait_for(job, "queued")["runs"][0]["ended_by"] == "migrated"


def test_any_job_leaves_a_node_that_an_autoscaler_is_removing(region):
    job = region.submit(**sleeper(gpus=8, clusters=["a"]))
    (node,) = nodes_of(region.wait_for(job, "running")["runs"][0])
    region.a.change_node(
        node, taints=[kube_nodes.TAINT, {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]
    )
    first, second = region.wait_for(job, "running", runs=2)["runs"]
    assert (first["ended_by"], node in nodes_of(second)) == ("migrated", False)


def test_a_drain_ends_with_a_checkpoint_while_the_gateway_is_away(region, tmp_path):
    job, node = polling(region, tmp_path, gpus=8, clusters=["a"], checkpoint_grace_s=8)
    region.gateway.process.send_signal(signal.SIGSTOP)
    try:
        drain(region.a, node)
        eventually(lambda: not region.a.pods(job))
    finally:
        region.gateway.process.send_signal(signal.SIGCONT)
    assert region.wait_for(job, "succeeded")["runs"][0]["ended_by"] == "migrated"
    assert (tmp_path / "resumed0").read_text() == "/ckpt/7"


@pytest.fixture
def impatient(region):
    """Cluster `a`, whose edge takes a node for down after a second."""
    region.a.edge.stop()
    region.a.start_edge(not_ready_s=1)
    yield region.a
    region.a.edge.stop()


def cut_off(site, node):
    site.kubelet.dead_nodes.add(node)
    site.set_ready(node, "Unknown")


@pytest.mark.parametrize("proof", ["taint", "return", "cancel"])
def test_a_job_wholly_on_an_unreachable_node_waits_for_proof(region, impatient, proof):
    site, half = impatient, {"gpus": 4, "clusters": ["a"]}
    job, hasty = region.submit(**sleeper(**half)), region.submit(**sleeper(**half, lost_after_s=3600))
    (node,) = {
        node for each in (job, hasty) for node in nodes_of(region.wait_for(each, "running")["runs"][0])
    }
    cut_off(site, node)
    region.wait_for(hasty, "running", runs=2)
    region.wait_for(region.submit(**sleeper(**half)), "running")
    record = region.job(job)
    assert (record["state"], record["reason"]["code"]) == ("stopping", "node_unreachable")
    assert node in record["reason"]["message"]

    if proof == "taint":
        site.change_node(node, taints=[kube_nodes.TAINT, OUT_OF_SERVICE])
    elif proof == "return":
        site.kubelet.dead_nodes.clear()
        site.set_ready(node, "True")
    else:
        region.cancel(job)
    eventually(lambda: region.job(job)["runs"][0]["ended_by"] == "fault")


def test_a_gang_whose_other_workers_were_seen_to_stop_needs_no_proof(region, impatient):
    job = region.submit(**sleeper(gpus=16, clusters=["a"]))
    region.wait_for(job, "running")
    cut_off(impatient, "a0")
    assert region.wait_for(job, "queued")["runs"][0]["ended_by"] == "fault"
