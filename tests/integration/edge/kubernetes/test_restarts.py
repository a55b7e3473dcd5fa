"""Edges, API servers and logs that come and go under running pods."""

import signal

import pytest

from tests.support.kube import ControlPlane
from tests.support.kube_jobs import TRAINER, python, sleeper
from tests.support.kube_region import CLAIMS, OTHERS, PODS, eventually


def names(pods):
    return {pod["metadata"]["name"] for pod in pods}


def test_edges_killed_in_mid_start_finish_the_start_and_keep_the_checkpoint_url(region, tmp_path):
    for site in region.sites:
        site.kubelet.pulls.clear()
    job = region.submit(**python(tmp_path, TRAINER, gpus=32, image="slow"))
    eventually(
        lambda: sorted((len(s.pods(job)), len(s.gated(job))) for s in region.sites) == [(2, 1), (2, 2)]
    )
    before = [names(site.pods(job)) for site in region.sites]
    for site in region.sites:
        site.edge.kill()
        site.kubelet.pulls.set()
        site.edge = site.launch_edge()

    assert len(region.wait_for(job, "running")["runs"]) == 1
    assert [names(site.pods(job)) for site in region.sites] == before
    eventually(lambda: len(list(tmp_path.glob("polling*"))) == 4)
    region.api.call("PATCH", f"/v1/jobs/{job}", {"suspended": True})
    region.wait_for(job, "suspended")
    region.api.call("PATCH", f"/v1/jobs/{job}", {"suspended": False})
    region.wait_for(job, "succeeded")
    assert (tmp_path / "resumed3").read_text() == "/ckpt/7"


def test_an_edge_killed_while_it_holds_leaves_no_stray_and_frees_only_what_is_gone(region):
    doomed = region.submit(**sleeper(gpus=8, clusters=["b"]))
    region.wait_for(doomed, "running")
    region.a.edge.process.send_signal(signal.SIGSTOP)
    job = region.submit(**sleeper(gpus=24))
    eventually(lambda: region.events("part.held", job))
    strays = names(region.b.gated(job))
    region.b.edge.kill()
    region.api.call("DELETE", f"/v1/jobs/{doomed}")

    region.b.start_edge()
    eventually(lambda: region.job(doomed)["runs"][0]["end_s"])
    assert not region.b.pods(doomed)
    eventually(lambda: len(now := names(region.b.pods())) == 1 and not now & strays)
    region.a.edge.process.send_signal(signal.SIGCONT)
    assert len(region.wait_for(job, "running")["runs"]) == 1


def test_an_api_server_restart_hides_no_deletion(region):
    site, plane = region.a, region.a.cluster
    if not isinstance(plane, ControlPlane):
        pytest.skip("this API server is not the tests' to restart")
    site.edge.stop()
    site.start_edge(lease={"namespace": "spanloom-test", "name": "edge", "duration_s": 600})
    kept, hit = (region.submit(**sleeper(gpus=8, clusters=["a"])) for _ in range(2))
    for job in (kept, hit):
        region.wait_for(job, "running")

    site.edge.process.send_signal(signal.SIGSTOP)
    plane.kill_server()
    # The clusters share an etcd. Unless it moves on, the new server can resume the edge's watch.
    region.b.make(f"/api/v1/namespaces/{OTHERS}/configmaps", {"metadata": {"name": "meanwhile"}})
    plane.start_server()
    plane.wait_until_ready()
    site.remove(f"{PODS}/{names(site.pods(hit)).pop()}")
    eventually(lambda: not site.api.items(f"{PODS}?labelSelector=spanloom.io/job%3D{hit}"))
    site.edge.process.send_signal(signal.SIGCONT)

    assert region.wait_for(hit, "running", runs=2)["runs"][0]["ended_by"] == "fault"
    assert site.edge.says("(410)")
    assert [run["ended_by"] for run in region.job(kept)["runs"]] == [None]
    site.edge.stop()


def test_of_two_edges_only_one_acts_and_the_other_takes_over(region):
    first, second = region.a.edge, region.a.launch_edge()
    eventually(lambda: second.says("stands by"))
    job = region.submit(**sleeper(gpus=8, clusters=["a"]))
    region.wait_for(job, "running")
    pods = names(region.a.pods())
    assert (len(pods), second.says("has found")) == (1, False)

    assert first.stop() == 0
    region.a.edge = second
    eventually(lambda: len(region.events("part.started", job)) == 2)
    assert names(region.a.pods()) == pods


def test_an_edge_that_shuts_down_leaves_running_pods_and_no_gated_ones(region):
    running = region.submit(**sleeper(gpus=8, clusters=["b"]))
    region.wait_for(running, "running")
    region.a.edge.process.send_signal(signal.SIGSTOP)
    held = region.submit(**sleeper(gpus=24))
    eventually(lambda: region.events("part.held", held))
    assert region.b.gated(held)

    assert region.b.edge.stop() == 0
    assert names(region.b.pods()) == names(region.b.pods(running)) == region.b.kubelet.running() != set()
    eventually(lambda: names(region.b.api.items(CLAIMS)) == names(region.b.pods()))


def test_a_paused_edge_starts_nothing_and_an_observing_one_touches_nothing(region):
    first, second = (region.submit(**sleeper(gpus=4, clusters=["a"])) for _ in range(2))
    for job in (first, second):
        region.wait_for(job, "running")
    region.a.edge.stop()
    region.a.start_edge(mode="paused")
    waiting = region.submit(**sleeper(gpus=4, clusters=["a"]))
    region.cancel(first)
    eventually(lambda: not region.a.pods(first))

    region.a.edge.stop()
    region.a.start_edge(mode="observe")
    region.api.call("DELETE", f"/v1/jobs/{second}")
    eventually(lambda: region.a.edge.says("only observes"))
    (pod,) = region.a.pods()
    assert "deletionTimestamp" not in pod["metadata"]
    assert region.job(waiting)["runs"] == []

    region.a.edge.stop()
    region.a.start_edge()
    region.wait_for(waiting, "running")


def test_an_edge_that_meets_another_log_stops_nothing_and_books_around_it(region):
    job = region.submit(**sleeper(gpus=8, clusters=["a"]))
    (worker,) = region.wait_for(job, "running")["runs"][0]["workers"]
    (survivor,) = names(region.a.pods())
    region.a.edge.stop()
    region.gateway.kill()
    region.nats.kill()
    region.start_log()
    region.a.start_edge()

    eventually(lambda: region.a.edge.says("they come from another region's log") and region.fits(gpus=24))
    fresh = region.submit(**sleeper(gpus=8, clusters=["a"]))
    assert region.wait_for(fresh, "running")["runs"][0]["workers"][0]["node"] != worker["node"]
    assert survivor in region.a.kubelet.running()
    assert not region.fits(gpus=1, clusters=["a"])
    region.a.remove(f"{PODS}/{survivor}")
