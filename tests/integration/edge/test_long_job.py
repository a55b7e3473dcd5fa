"""A real torchrun job across two edges meets all that a month brings, with `retries: 0`."""

import os
import signal
import sys
from pathlib import Path

import psutil

from tests.integration.edge.test_handshake import needs_torch
from tests.support.deployment import Deployment
from tests.support.up import eventually

# Each run resumes at a known step, and stays where its trouble is due until that has come.
TRAIN = """
import hashlib, os, pathlib, time
import torch, torch.distributed as dist
import spanloom_job

def deadlock():
    pathlib.Path("hangs").touch()
    time.sleep(600)

def linger(marker):
    while not checkpoints.requested():
        pathlib.Path(f"{marker}-{rank}").write_text(str(os.getppid()))
        print("lingering")
        dist.barrier()
        time.sleep(0.1)

dist.init_process_group("gloo")
rank, step = dist.get_rank(), 0
weights, momentum = torch.ones(16), torch.zeros(16)
with spanloom_job.Checkpoints() as checkpoints:
    if checkpoints.resume_from:
        step, weights, momentum = torch.load(checkpoints.resume_from)
    first = step if os.environ["TROUBLED"] else None
    print("starts at", step)
    pathlib.Path(f"loaded-{os.environ['SPANLOOM_JOB_ID']}-{os.environ['SPANLOOM_ATTEMPT']}").touch()
    while step < 50:
        torch.manual_seed(2 * step + rank)
        inputs = torch.randn(32, 16)
        gradient = inputs.T @ (inputs @ weights - inputs.sin().sum(1)) / 32
        dist.all_reduce(gradient)
        momentum = 0.9 * momentum + gradient
        weights = weights - 0.01 * momentum
        step += 1
        spanloom_job.step(step)
        if (first, step) == (0, 15):
            linger("kill")
        if (first, step, rank) == (10, 25, 1):
            deadlock()
        if (first, step) == (20, 35):
            linger("preempt")
        is_last = checkpoints.requested()
        if is_last or step % 10 == 0:
            if rank == 0:
                torch.save((step, weights, momentum), f"step-{step}")
            dist.barrier()
            (checkpoints.acknowledge if is_last else checkpoints.report)(f"step-{step}", step)
        if is_last:
            break
    print("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest())
dist.destroy_process_group()
"""
# On a busy machine PyTorch takes longer to load than this test can wait for a hang.
LAUNCH = """
(until [ -e loaded-$SPANLOOM_JOB_ID-$SPANLOOM_ATTEMPT ]; do echo loading; sleep 1; done) &
exec torchrun train.py
"""
NODE = {"vendor": "nvidia", "model": "H100", "gpus": 1, "gpu_cores": 132, "hbm_gib": 80}
TELEMETRY = {
    "sources": [{"file": "{node}.metrics"}],
    "every_s": 1,
    "collect_every_s": 5,
    "rules": {"recover_s": 1},
}
REGION = {
    "region": "small",
    "profiles": {"node": NODE | {"cpus": 8, "memory_gib": 64}},
    "clusters": [
        {"name": hall, "nodes": [{"names": f"{hall}0", "profile": "node"}], "telemetry": TELEMETRY}
        for hall in "ab"
    ],
    "spine": [{"between": ["a", "b"], "gbps": 800, "latency_us": 50}],
    "tenants": [{"name": "owner", "floor": {"gpus": 2}}, {"name": "lab"}],
}


def export_xid(folder, node, xid):
    (folder / "next").write_text(f'DCGM_FI_DEV_XID_ERRORS{{gpu="0"}} {xid}\n')
    (folder / "next").replace(folder / f"{node}.metrics")


def kill_tree(pid):
    launcher = psutil.Process(pid)
    for process in (*launcher.children(recursive=True), launcher)[::-1]:
        process.send_signal(signal.SIGKILL)


@needs_torch
def test_a_killed_node_a_hang_a_failover_and_a_preemption_change_no_weight(nats_server, tmp_path):
    with Deployment(tmp_path) as deployment:
        user = deployment.user
        user.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{user.env['PATH']}"
        user.write("region.json", REGION)
        (tmp_path / "train.py").write_text(TRAIN)
        for hall in "ab":
            export_xid(tmp_path, f"{hall}0", 0)
            deployment.edge(nats_server.url, hall)
        leader = deployment.gateway(nats_server.url)
        eventually(leader.api.leads)
        api = deployment.gateway(nats_server.url).api

        def train(name, troubled):
            env = {"TROUBLED": troubled, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
            keys = {"tenant": "lab", "gpus": 2, "retries": 0, "progress_timeout_s": 6}
            return api.submit(name, command=["sh", "-c", LAUNCH], env=env, **keys)

        def record():
            return api.get(f"/v1/jobs/{job}")

        def logs(job, attempt, worker):
            return api.get(f"/v1/jobs/{job}/logs?attempt={attempt}&worker={worker}").decode()

        job = train("train", "yes")
        launcher = int(eventually(lambda: (marker := tmp_path / "kill-1").exists() and marker.read_text()))
        eventually(lambda: record()["runs"][0]["last_checkpoint"])
        node = record()["runs"][0]["workers"][1]["node"]
        kill_tree(launcher)
        # The exporter tells of the fault only after the crash. Then the node is rebooted.
        eventually(lambda: (record()["reason"] or {}).get("code") == "awaiting_verdict")
        export_xid(tmp_path, node, 79)
        eventually(lambda: record()["runs"][0]["ended_by"])
        export_xid(tmp_path, node, 0)

        eventually((tmp_path / "hangs").exists)
        leader.kill()
        eventually((tmp_path / "preempt-0").exists)
        api.submit("claim", tenant="owner", gpus=2, command=["true"])
        runs = api.wait_for(job, "succeeded")["runs"]
        undisturbed = train("undisturbed", "")

        assert [run["ended_by"] for run in runs] == ["fault", "failed", "preempted", "finished"]
        assert all({worker["cluster"] for worker in run["workers"]} == {"a", "b"} for run in runs)
        assert [run["last_checkpoint"]["step"] for run in runs] == [10, 20, 35, 50]
        assert 10 <= runs[0]["last_step"] <= 15  # a killed process reports nothing more
        assert [run["last_step"] for run in runs[1:]] == [25, 35, 50]
        for run, step in zip(runs, (0, 10, 20, 35), strict=True):
            assert all(f"starts at {step}\n" in logs(job, run["attempt"], worker) for worker in (0, 1))
        assert " in deadlock\n" in logs(job, runs[1]["attempt"], 1)

        _, killed, hung, preempted, finished, *_ = user.run("show", job).stdout.split("\n\n")
        assert f"Ended by a fault: node {node} in {node[0]} has a fault: xid" in killed
        assert "Hung: it has shown no step, checkpoint or output for 6 s" in hung
        assert "Last step 25. Last checkpoint at step 20, step-20." in hung
        assert "failed first" not in killed + hung
        assert "Evicted by claim" in preempted
        assert "Lost no work" in preempted
        assert "Finished." in finished

        assert len(api.wait_for(undisturbed, "succeeded")["runs"]) == 1
        _, found, expected = logs(undisturbed, 1, 0).rpartition("weights ")
        assert found
        assert f"weights {expected[:64]}" in logs(job, runs[-1]["attempt"], 0)
