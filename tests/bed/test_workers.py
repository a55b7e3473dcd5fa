"""What only a real kubelet can show of a worker: how it ends, and what it finds in its container."""

from tests.bed.machines.images import BUSYBOX
from tests.bed.region import wait_until

_HIDES_SIGTERM = "trap 'exit 0' TERM; sleep 999 & wait"


def shell(region, name, script, **job):
    return region.submit(**{"name": name, "gpus": 1, "image": BUSYBOX, "command": ["sh", "-c", script]} | job)


def test_each_way_to_fail_is_reported_with_its_cause(region):
    scratch = {
        "containers": [{"name": "worker", "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}]}],
        "volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}}],
    }
    fills = f"dd if=/dev/zero of=/scratch/file bs=1M count=5; {_HIDES_SIGTERM}"
    causes = {
        "exceeds the limit": shell(region, "fills", fills, template={"spec": scratch}),
        "deadline": shell(region, "late", _HIDES_SIGTERM, template={"spec": {"activeDeadlineSeconds": 10}}),
        "not found": shell(region, "no-image", "true", image="missing:1"),
        "could not start": shell(region, "no-command", "", command=["/missing"]),
        "exited with code 3": shell(region, "crashes", "exit 3"),
    }
    for cause, job in causes.items():
        assert cause in job.wait_for("failed")["reason"]["message"]


def test_a_worker_that_has_crashed_keeps_its_log(region):
    job = shell(region, "last-words", "df -k /dev/shm; exit 1")
    job.wait_for("failed")
    wait_until(lambda: region.free_gpus() == 32)
    shm_kib = region.user.run("logs", job.id).stdout.splitlines()[1].split()[1]
    assert int(shm_kib) > 64 * 1024


def test_exec_enters_a_pod_and_the_log_outlives_it(region):
    job = shell(region, "entered", "echo hello; exec sleep 999")
    job.wait_for("running")
    script = "sleep 888 >/dev/null 2>&1 & echo $SPANLOOM_JOB_ID; exit 3"
    assert region.user.run("exec", job.id, "-T", "--", "sh", "-c", script, status=3).stdout == f"{job.id}\n"
    assert (
        "888"
        not in region.user.run("exec", job.id, "-T", "--", "sh", "-c", "cat /proc/[0-9]*/cmdline").stdout
    )
    assert "/dev/pts/" in region.user.run("exec", job.id, "-t", "--", "tty").stdout
    region.user.run("cancel", job.id)
    wait_until(lambda: region.free_gpus() == 32)
    assert region.user.run("logs", job.id).stdout == "hello\n"


def test_a_worker_with_no_handler_ends_on_sigterm(region):
    job = shell(region, "plain", "exec sleep 999", checkpoint_grace_s=120)
    job.wait_for("running")
    region.user.run("suspend", job.id)
    (run,) = job.wait_for("suspended")["runs"]
    assert run["workers"][0]["exit_code"] == 128 + 15


def test_a_services_replica_is_reached_by_its_name(region):
    server = {"command": ["python", "-m", "http.server", "8000"], "ports": {"http": 8000}}
    where = {"gpus": 1, "clusters": ["hall-b"]}
    service = region.submit(
        name="files",
        kind="service",
        replicas=1,
        readiness={"path": "/"},
        checkpoint_grace_s=1,
        **server | where,
    )
    wait_until(lambda: region.get(f"/v1/jobs/{service.id}/endpoints")["endpoints"])
    shell(region, "client", "until wget -O- http://files-serve:8000; do sleep 1; done", **where).wait_for(
        "succeeded"
    )
