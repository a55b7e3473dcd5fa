"""Gangs as pods, when nothing goes wrong."""

import base64
import json

import pytest

from tests.support import kube_nodes
from tests.support.kube import ControlPlane
from tests.support.kube_jobs import TRAINER, python, sleeper
from tests.support.kube_region import CLAIMS, JOBS, eventually
from tests.support.kubelet import digest_of


def test_a_job_spans_both_clusters_is_preempted_with_a_checkpoint_and_resumes(region, tmp_path):
    job = region.submit(**python(tmp_path, TRAINER, gpus=32))
    workers = region.wait_for(job, "running")["runs"][0]["workers"]
    eventually(lambda: len(list(tmp_path.glob("polling*"))) == 4)
    assert {worker["node"] for worker in workers} == {"a0", "a1", "b0", "b1"}
    first_address = {"a": "127.0.1.1", "b": "127.0.2.1"}[workers[0]["cluster"]]
    assert (tmp_path / "met1").read_text() == str([first_address, [1, 2, 3]])

    urgent = region.submit("urgent", **sleeper(gpus=8, priority=1))
    region.wait_for(urgent, "running")
    assert len(list(tmp_path.glob("told*"))) == 4
    assert not any(site.pods(job) for site in region.sites)
    region.cancel(urgent)

    runs = region.wait_for(job, "succeeded")["runs"]
    assert [(run["ended_by"], run["preempted_by"]) for run in runs] == [
        ("preempted", urgent),
        ("finished", None),
    ]
    assert [path.read_text() for path in tmp_path.glob("resumed*")] == ["/ckpt/7"] * 4


def test_claims_get_the_very_gpus_and_nics_that_the_gateway_chose(region):
    jobs = [region.submit(**sleeper(gpus=gpus, clusters=["b"])) for gpus in (2, 1, 4)]
    for job in jobs:
        region.wait_for(job, "running")
    # What the first job frees comes first in the slices' order for neither the next job nor the scheduler.
    region.cancel(jobs.pop(0))
    jobs.append(region.submit(**sleeper(gpus=1, clusters=["b"])))
    for job in jobs:
        (worker,) = region.wait_for(job, "running")["runs"][0]["workers"]
        (pod,) = region.b.pods(job)
        claim = region.b.api.call("GET", f"{CLAIMS}/{pod['metadata']['name']}")
        given = {
            (each["pool"], each["device"]) for each in claim["status"]["allocation"]["devices"]["results"]
        }
        node, gpus = worker["node"], worker["gpus"]
        assert given == {(node, name) for gpu in gpus for name in (f"gpu-{7 - gpu}", f"nic-{gpu}")}
        assert worker["gpu_uuids"] == [kube_nodes.uuid(node, gpu) for gpu in gpus]
        assert (worker["image_digest"], worker["advisory"]) == (digest_of("trainer"), False)


def test_with_a_device_plugin_only_a_whole_node_is_exact(region):
    jobs = [region.submit(**sleeper(gpus=gpus, clusters=["a"])) for gpus in (8, 2)]
    whole, part = (region.wait_for(job, "running")["runs"][0]["workers"][0] for job in jobs)
    assert (whole["advisory"], whole["gpu_uuids"]) == (
        False,
        [kube_nodes.uuid(whole["node"], i) for i in range(8)],
    )
    assert (part["advisory"], part["gpu_uuids"]) == (True, None)
    (pod,) = region.a.pods(jobs[1])
    assert (pod["spec"]["nodeName"], pod["metadata"].get("managedFields")) == (part["node"], None)
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}


def test_a_job_that_does_not_poll_gets_sigterm_and_its_whole_grace(region, tmp_path):
    script = "signal.signal(signal.SIGTERM, lambda *_: say('term')); say('up'); wait_for('saved')"
    script += "; print('last words'); os._exit(0)"  # which flushes nothing
    job = region.submit(**python(tmp_path, script, gpus=8, checkpoint_grace_s=200))
    eventually((tmp_path / "up").exists)
    region.wait_for(job, "running")
    region.api.call("PATCH", f"/v1/jobs/{job}", {"suspended": True})
    eventually((tmp_path / "term").exists)
    (pod,) = region.a.pods(job) + region.b.pods(job)
    assert 100 < pod["metadata"]["deletionGracePeriodSeconds"] <= 200
    assert region.job(job)["state"] == "checkpointing"
    (tmp_path / "saved").touch()
    region.wait_for(job, "suspended")
    if isinstance(region.a.cluster, ControlPlane):  # one in a container cannot reach the stand-in kubelet
        eventually(lambda: not any(site.pods(job) for site in region.sites))
        with region.command("logs", job) as reader:
            assert reader.stdout.read() == "last words\n"


def test_a_job_brings_its_template_secrets_and_overrides(region, tmp_path):
    secret = {"metadata": {"name": "hub"}, "data": {"token": base64.b64encode(b"s3cret").decode()}}
    for site in region.sites:
        site.make(f"/api/v1/namespaces/{JOBS}/secrets", secret)
    worker = {"name": "main", "env": [{"name": "WHO", "value": "rank $(NODE_RANK)"}]}
    spec = {"hostNetwork": True, "containers": [worker, {"name": "shipper", "image": "shipper"}]}
    script = "meet(); say(f'env{rank}', json.dumps([os.environ[k] for k in ('TOKEN', 'WHO', 'HALL')]))"
    job = python(
        tmp_path,
        script,
        gpus=32,
        env={"TOKEN": {"secret": "hub", "key": "token"}, "HALL": "$(WHO) $$"},
        template={"spec": spec},
        per_cluster={"b": {"image": "mirrored", "env": {"HALL": "b"}}},
    )
    job = region.submit(**job)
    for rank, worker in enumerate(region.wait_for(job, "succeeded")["runs"][0]["workers"]):
        hall, image = ("b", "mirrored") if worker["cluster"] == "b" else ("$(WHO) $$", "trainer")
        assert json.loads((tmp_path / f"env{rank}").read_text()) == ["s3cret", f"rank {rank}", hall]
        assert worker["image_digest"] == digest_of(image)
    assert not region.events("rendezvous.found", job), "on the host's network it is known from the hold"


def test_a_job_keeps_to_its_own_node_selector(region):
    for shelf in "01":
        job = region.submit(**sleeper(gpus=1, template={"spec": {"nodeSelector": {"shelf": shelf}}}))
        assert region.wait_for(job, "running")["runs"][0]["workers"][0]["node"][1] == shelf
    assert "node_not_selected" in {event["reason"]["code"] for event in region.events("part.refused")}


def test_a_job_with_no_program_holds_its_gpus_with_pods(region):
    job = region.submit(gpus=32)
    region.wait_for(job, "running")
    assert [len(site.kubelet.running()) for site in region.sites] == [2, 2]


def test_logs_can_be_followed_and_outlast_the_job(region, tmp_path):
    if not isinstance(region.a.cluster, ControlPlane):
        pytest.skip("an API server in a container cannot reach the stand-in kubelet on loopback")
    script = "print('first', rank); wait_for('go'); print('x' * 1_200_000); print('last')"
    job = region.submit(**python(tmp_path, script, gpus=16))
    rest = "x" * 1_200_000 + "\nlast\n"
    with region.command("logs", job, "--worker", "1", "-f") as follower:
        first = follower.stdout.readline()
        (tmp_path / "go").touch()
        assert (first, follower.stdout.read() == rest, follower.wait()) == ("first 1\n", True, 0)
    region.wait_for(job, "succeeded")
    with region.command("logs", job) as reader:
        assert reader.stdout.read() == "first 0\n" + rest


def test_logs_are_whole_after_the_edge_has_restarted_and_the_pods_have_gone(region, tmp_path):
    if not isinstance(region.a.cluster, ControlPlane):
        pytest.skip("an API server in a container cannot reach the stand-in kubelet on loopback")
    script = "print('before', rank); wait_for('go'); print('meanwhile', rank); wait_for('never')"
    job = region.submit(**python(tmp_path, script, gpus=16))
    region.wait_for(job, "running")

    def lines(*options):
        with region.command("logs", job, "--all", *options) as reader:
            return reader.stdout.read().splitlines()

    eventually(lambda: len(lines()) == 2)
    for site in region.sites:
        site.edge.kill()
    (tmp_path / "go").touch()
    for site in region.sites:
        site.start_edge()
    eventually(lambda: len(lines()) >= 4)
    region.api.call("DELETE", f"/v1/jobs/{job}")
    eventually(lambda: not any(site.pods(job) for site in region.sites))
    whole = lines()
    assert sorted(whole[:2]) == ["[0] before 0", "[1] before 1"]
    assert whole[2:] == lines("--tail", "1")
    assert sorted(whole[2:]) == ["[0] meanwhile 0", "[1] meanwhile 1"]


def test_one_pods_output_is_progress_and_a_run_that_falls_silent_is_restarted(region, tmp_path):
    if not isinstance(region.a.cluster, ControlPlane):
        pytest.skip("an API server in a container cannot reach the stand-in kubelet on loopback")
    script = """
import os, time
if os.environ['SPANLOOM_ATTEMPT'] == '1':
    for step in range(20 if os.environ['NODE_RANK'] == '1' else 0):
        print('step', step, flush=True)
        time.sleep(0.5)
    wait_for('never')
"""
    job = region.submit(**python(tmp_path, script, gpus=16), progress_timeout_s=5)
    hung, _ = region.wait_for(job, "succeeded")["runs"]
    assert (hung["ended_by"], hung["reason"]["code"]) == ("failed", "stalled")
    with region.command("logs", job, "--attempt", "1", "--worker", "1") as reader:
        assert "step 19\n" in reader.stdout.read()


def test_storage_becomes_a_mount_of_the_clusters_own_claim(region):
    job = region.submit(**sleeper(gpus=8, storage={"checkpoints": "/ckpt"}))
    (pod,) = eventually(lambda: region.a.pods(job))
    volume, mount = pod["spec"]["volumes"][0], pod["spec"]["containers"][0]["volumeMounts"][0]
    assert volume["persistentVolumeClaim"] == {"claimName": "checkpoints"}
    assert mount == {"name": volume["name"], "mountPath": "/ckpt"}


def test_each_copy_of_an_array_gets_the_program_that_they_share(region):
    env = {f"V{at}": "v" * 100 for at in range(2000)}
    array = region.submit(**sleeper(gpus=1, array=3, clusters=["a"]) | {"env": env})
    for index in range(3):
        region.wait_for(f"{array}-{index}", "running")
        (pod,) = region.a.pods(f"{array}-{index}")
        given = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
        assert given.items() >= (env | {"SPANLOOM_ARRAY_INDEX": str(index)}).items()
