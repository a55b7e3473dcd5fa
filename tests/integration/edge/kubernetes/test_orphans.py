"""Pods that outlive their edge, while the log is out of reach or has lost them."""

import gzip
import shutil
import signal
import time

from tests.support.kube_jobs import sleeper
from tests.support.kube_region import PODS, SYSTEM, Service, eventually

LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{SYSTEM}/leases"
NOTE = "spanloom.io/confirmed-at"


def test_an_edge_that_restarts_while_cut_off_kills_only_the_job_whose_time_is_up(region):
    site = region.a
    jobs = [region.submit(**sleeper(gpus=4, clusters=["a"], lost_after_s=s)) for s in (3600, 7200)]
    for job in jobs:
        region.wait_for(job, "running")
    (lease,) = eventually(
        lambda: [each for each in site.api.items(LEASES) if NOTE in each["metadata"].get("annotations", {})]
    )
    site.edge.kill()
    region.gateway.process.send_signal(signal.SIGSTOP)
    try:
        an_hour_ago = {"metadata": {"annotations": {NOTE: str(int(time.time()) - 3600)}}}
        site.api.call("PATCH", f"{LEASES}/{lease['metadata']['name']}", an_hour_ago)
        site.start_edge()
        eventually(lambda: not site.pods(jobs[0]))
    finally:
        region.gateway.process.send_signal(signal.SIGCONT)
    assert region.wait_for(jobs[0], "running", runs=2)["runs"][0]["ended_by"] == "fault"
    assert [run["ended_by"] for run in region.job(jobs[1])["runs"]] == [None]


def restore(region, archive):
    region.gateway.kill()
    region.nats.kill()
    shutil.rmtree(region.nats.folder)
    region.nats.start()
    restoring = Service(archive.with_suffix(".log"), "restore", archive, "--nats-url", region.nats.url)
    assert restoring.process.wait() == 0, restoring.log.read_text()
    arguments = region.gateway.process.args[3:]
    region.gateway = Service(region.gateway.log, *arguments, "--archive", archive)


def test_a_job_that_a_stale_archive_shows_waiting_does_not_start_beside_its_surviving_pod(
    region, tmp_path, request
):
    blocker, job = (region.submit(**sleeper(gpus=gpus, clusters=["a"])) for gpus in (16, 8))
    region.wait_for(blocker, "running")
    (archive := tmp_path / "archive").mkdir()
    with region.api.open("GET", "/v1/audit/export") as export:
        (archive / "000000000001.jsonl.gz").write_bytes(gzip.compress(export.read()))
    region.cancel(blocker)
    region.wait_for(job, "running")
    (survivor,) = region.a.pods(job)

    region.a.edge.kill()
    restore(region, archive)
    request.config.add_cleanup(region.gateway.kill)
    region.a.start_edge()
    eventually(lambda: region.fits(gpus=8, clusters=["b"]))
    region.cancel(blocker)
    eventually(lambda: (region.job(job)["reason"] or {}).get("code") == "running_unknown")
    assert region.job(job)["runs"] == []

    region.a.remove(f"{PODS}/{survivor['metadata']['name']}")
    region.wait_for(job, "running")
