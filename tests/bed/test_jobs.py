"""Jobs in real containers, through preemption, a drain, a dead kubelet and restarts of Spanloom itself."""

from tests.bed.machines.layout import HALL_A, HALL_B, HALLS, NODES
from tests.bed.machines.nodes import kubelet_killed
from tests.bed.region import JOBS, PATIENCE_S, get, kubectl, wait_until


def assert_no_step_was_lost_or_repeated(job, workers, runs):
    for rank in range(workers):
        steps = job.steps(rank)
        assert len(steps) == runs
        done = [step for run in steps for step in run]
        assert done == list(range(len(done)))


def pods_of(job, hall):
    return get(hall, "pods", f"--selector=spanloom.io/job={job.id}", namespace=JOBS)["items"]


def test_a_job_across_both_clusters_is_preempted_saves_resumes_and_succeeds(region):
    job = region.train("wide", gpus=24)
    assert {worker["cluster"] for worker in job.workers()} == {"hall-a", "hall-b"}

    owner = region.submit(name="owner", tenant="owner", gpus=16, command=["true"])
    owner.wait_for("succeeded")
    job.wait_for_steps(run=1)
    first, second = job.finish()["runs"]

    assert (first["ended_by"], first["preempted_by"], second["ended_by"]) == (
        "preempted",
        owner.id,
        "finished",
    )
    assert_no_step_was_lost_or_repeated(job, workers=3, runs=2)
    for rank, worker in enumerate(second["workers"]):
        assert (worker["exit_code"], worker["image_digest"][:7]) == (0, "sha256:")
        said = region.user.run("logs", job.id, "--worker", rank).stdout
        assert set(said.split()[-1].split(",")) == {f"GPU-{worker['node']}-{gpu}" for gpu in range(8)}


def test_a_gang_restarts_once_when_a_kubelet_is_killed_under_it(region):
    job = region.train("bereaved", gpus=24)
    node = next(worker["node"] for worker in job.workers() if worker["cluster"] == "hall-b")

    with kubelet_killed(NODES[node]):
        job.wait_for_steps(run=1)
        assert node not in {worker["node"] for worker in job.workers()}
    # The kubelet comes back, finds its old pod deleted, and frees the node.
    wait_until(lambda: region.free_gpus() == 8)
    assert node not in {pod["spec"]["nodeName"] for pod in pods_of(job, HALL_B)}
    first, _ = job.finish()["runs"]

    assert node in first["reason"]["message"]
    before, after = job.steps()
    assert 0 < after[0] <= before[-1] + 1, "it resumes from a routine checkpoint"


def test_a_job_runs_on_while_the_edges_and_the_gateways_are_restarted(region):
    def containers():
        pods = [pod for hall in HALLS for pod in pods_of(job, hall)]
        return {status["containerID"] for pod in pods for status in pod["status"]["containerStatuses"]}

    job = region.train("steady", gpus=24)
    before = containers()

    for hall, component in ((HALL_A, "gateway"), (HALL_A, "edge"), (HALL_B, "edge")):
        kubectl(hall, "delete", "pods", f"--selector=app.kubernetes.io/component={component}")
    job.wait_for_steps(run=0)
    wait_until(lambda: region.free_gpus() == 8)
    for hall in HALLS:
        kubectl(hall, "rollout", "status", "deployment/spanloom-edge", f"--timeout={PATIENCE_S}s")
    assert (containers(), len(before), len(job.record()["runs"])) == (before, 3, 1)

    # The new edges have adopted it: it still hears a request for a checkpoint.
    region.user.run("suspend", job.id)
    job.wait_for("suspended")
    region.user.run("resume", job.id)
    job.wait_for_steps(run=1)
    job.finish()
    assert_no_step_was_lost_or_repeated(job, workers=3, runs=2)


def test_kubectl_drain_moves_a_job_with_its_work_kept_and_then_finishes(region):
    job = region.train("moved", gpus=24)
    node = next(worker["node"] for worker in job.workers() if worker["cluster"] == "hall-b")

    try:
        kubectl(
            HALL_B, "drain", node, "--ignore-daemonsets", "--delete-emptydir-data", f"--timeout={PATIENCE_S}s"
        )
        job.wait_for_steps(run=1)
        assert node not in {worker["node"] for worker in job.workers()}
    finally:
        kubectl(HALL_B, "uncordon", node)
    assert len(job.finish()["runs"]) == 2
    assert_no_step_was_lost_or_repeated(job, workers=3, runs=2)
