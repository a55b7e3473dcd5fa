"""What each operator's kind becomes, and what its workers are told to run."""

import json
import os
import subprocess

import pytest

from spanloom.manifests import read_jobs
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.job import Rollout
from spanloom_schemas.spec.workload_kinds import PodSetRule, WorkloadKind
from tests.support.manifests import indexed_job, manifest, mpi_job, pod, ray_job, train_job, volcano_job
from tests.unit.spanloom.manifests.test_reading import KUEUE, SERVER, read, spec_of, unmet
from tests.unit.spanloom.manifests.test_workers import FIRST, built, process

FOUR = {"limits": {"nvidia.com/gpu": 4}}


def roles(spec):
    return [(role.name, role.gpus_per_worker, role.ends_job) for role in spec.roles]


def program(folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)


def start(tree, worker, folder, **variables):
    command, env = process(tree, worker)
    env |= {"PATH": f"{folder}:{os.environ['PATH']}", "TMPDIR": str(folder)} | variables
    return subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE, text=True)


def test_an_mpi_job_ends_with_its_launcher_and_stays_in_one_cluster():
    tree = mpi_job(pod(0, command=["mpirun"]), pod(4))
    spec = spec_of(tree)
    assert (spec.gpus, spec.within, roles(spec)) == (
        8,
        "cluster",
        [("launcher", 0, True), ("worker", 4, False)],
    )
    made = built(tree, 2).pod["spec"]
    assert (made["hostname"], made["containers"][0]["command"][-2:]) == (
        "train-worker-1",
        ["/usr/sbin/sshd", "-De"],
    )
    assert made["volumes"][0]["secret"]["secretName"] == "mpi-ssh"


def test_a_launcher_whose_image_has_the_command_gets_its_hostfile_from_an_init_container():
    made = built(mpi_job(pod(0, args=["mpirun"]), pod(), mpiImplementation="MPICH"), 0).pod["spec"]
    assert "command" not in made["containers"][0]
    assert made["initContainers"][0]["command"][-4:] == ["train-worker-%d.train:1", "2", "", "true"]


def test_a_local_launcher_has_one_host_with_the_slots_and_gpus_of_its_workers(tmp_path):
    launch = 'cat "$OMPI_MCA_orte_default_hostfile"; echo "$CUDA_VISIBLE_DEVICES"'
    tree = mpi_job(
        pod(0, command=["sh", "-c", launch]), pod(2), 1, slotsPerWorker=2, runLauncherAsWorker=True
    )
    with (
        start(tree, 1, tmp_path, CUDA_VISIBLE_DEVICES="4,5") as worker,
        start(tree, 0, tmp_path, CUDA_VISIBLE_DEVICES="2") as launcher,
    ):
        try:
            assert launcher.communicate(timeout=60)[0] == "localhost slots=4\n2,4,5\n"
        finally:
            worker.kill()
            launcher.kill()


def test_a_ray_head_starts_ray_and_then_runs_the_entrypoint_to_its_end(tmp_path):
    program(tmp_path, "ray", 'echo "$@"; [ "$1" != job ] || exit 3')
    program(tmp_path, "python3", "")
    parameters = {"port": "7000", "resources": """'{"a": 1}'""", "disable-usage-stats": "true", "x": "false"}
    worker = pod(resources={"limits": {"nvidia.com/gpu": 2, "cpu": "1500m"}})
    tree = ray_job(pod(0), worker, parameters=parameters, runtimeEnvYAML="pip: [it's]")
    assert roles(spec_of(tree)) == [("headgroup", 0, True), ("trials", 2, False)]
    with start(tree, 0, tmp_path) as head, start(tree, 1, tmp_path) as node:
        assert head.communicate(timeout=60)[0].splitlines() == [
            f'start --num-gpus=0 --head --dashboard-host={FIRST} --port=7000 --resources={{"a": 1}} '
            "--disable-usage-stats",
            """job submit --runtime-env-json={"pip": ["it's"]} -- python sweep.py""",
        ]
        assert head.returncode == 3
        assert (
            node.communicate(timeout=60)[0]
            == f"start --num-cpus=2 --num-gpus=2 --address={FIRST}:7000 --block\n"
        )


def test_a_ray_cluster_runs_until_it_is_cancelled():
    tree = manifest("ray.io/v1", "RayCluster", ray_job(pod(0), pod())["spec"]["rayClusterSpec"])
    assert not any(role.ends_job for role in spec_of(tree).roles)
    assert process(tree, 0)[0][-1].endswith("--block")


def test_a_train_job_takes_what_it_leaves_out_from_its_runtime():
    node = pod(4, name="node", env=[{"name": "A", "value": "old"}, {"name": "B", "value": "kept"}])
    jobs = [{"name": "node", "template": {"spec": {"template": node}}}]
    written = {"mlPolicy": {"numNodes": 3}, "template": {"spec": {"replicatedJobs": jobs}}}
    runtime = manifest("trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime", written, name="own")
    job = train_job("own", command=["torchrun"], env=[{"name": "A", "value": "new"}], numProcPerNode=2)
    found = read(job, runtime)
    assert (found.entries[0].gpus, found.entries[0].workers, found.notes) == (12, 3, [])
    command, env = process({"apiVersion": "v1", "kind": "List", "items": [job, runtime]}, 1)
    assert (command, env["A"], env["B"], env["PET_NPROC_PER_NODE"]) == (("torchrun",), "new", "kept", "2")
    with pytest.raises(InputError, match="size depends on its runtime"):
        read(job)


def test_a_train_job_for_mpi_counts_its_launcher_as_a_node():
    spec = spec_of(train_job("deepspeed-distributed", numNodes=3, resourcesPerNode=FOUR, command=["mpirun"]))
    assert (spec.gpus, spec.workers, [role.ends_job for role in spec.roles]) == (12, 3, [True, False])


def test_volcanos_plugins_give_their_variables():
    tree = volcano_job({"pytorch": ["--master=boss", "--port=7"]}, worker=(2, pod()), boss=(1, pod()))
    wanted = {"MASTER_ADDR": FIRST, "MASTER_PORT": "7", "RANK": "2", "WORLD_SIZE": "3", "VC_TASK_INDEX": "1"}
    assert process(tree, 2)[1].items() >= wanted.items()
    tree = volcano_job({"svc": [], "tensorflow": []}, ps=(1, pod(0)), worker=(2, pod()))
    tree["spec"]["tasks"][1]["policies"] = [{"event": "TaskCompleted", "action": "CompleteJob"}]
    tree["spec"]["queue"] = "speech"
    assert process(tree, 0)[1]["VC_WORKER_HOSTS"] == "train-worker-0.train,train-worker-1.train"
    spec = spec_of(tree)
    assert (spec.tenant, roles(spec), unmet(tree)) == (
        "speech",
        [("ps", 0, False), ("worker", 1, True)],
        ["tensorflow"],
    )


def test_a_missing_master_task_is_named():
    with pytest.raises(InputError, match="no task with pods is called 'boss'"):
        read(volcano_job({"pytorch": ["--master=boss"]}, worker=(2, pod())))


def test_a_deployment_becomes_a_service():
    written = {"replicas": 8, "template": SERVER, "strategy": {"rollingUpdate": {"maxSurge": 3}}}
    spec = spec_of(manifest("apps/v1", "Deployment", written))
    assert (spec.kind, spec.replicas, spec.gpus, spec.rollout) == ("service", 8, 4, Rollout(3, 2))
    assert spec.readiness.path == "/health"


def member(name, gpus, index):
    labels = {"pod-group-name": "team", "pod-group-pod-index": str(index), "queue-name": "llm"}
    labels = {KUEUE + key: value for key, value in labels.items()}
    size = {f"{KUEUE}pod-group-total-count": "3"}
    return manifest("v1", "Pod", pod(gpus)["spec"], name=name, labels=labels, annotations=size)


def test_a_group_of_pods_is_one_gang_in_the_order_of_its_indices():
    pods = member("b", 2, 1), member("c", 2, 2), member("a", 0, 0)
    found = read(*pods, manifest("v1", "Pod", pod()["spec"], name="alone"))
    sizes = [(entry.spec.name, entry.gpus, entry.workers, entry.queue) for entry in found.entries]
    assert (sizes, found.notes) == ([("team", 4, 3, "llm"), ("alone", 1, 1, None)], [])
    assert [role.gpus_per_worker for role in found.entries[0].spec.roles] == [0, 2]
    with pytest.raises(InputError, match="the group has 3 pods, but the file holds 2"):
        read(*pods[:2])


def test_a_claim_that_the_file_shows_to_hold_no_gpus_is_passed_on():
    channel = {"channel": {"resourceClaimTemplate": {"name": "imex"}}}
    job = indexed_job(pod(0, spec={"resourceClaims": [{"name": "c", "resourceClaimTemplateName": "imex"}]}))
    assert read(manifest("resource.nvidia.com/v1beta1", "ComputeDomain", channel), job).entries[0].gpus == 0


def test_a_deployment_beside_a_job_is_left_to_kubectl():
    etcd = manifest("apps/v1", "Deployment", {"template": pod(0)}, name="etcd")
    found = read(etcd, indexed_job(pod()))
    assert [entry.kind for entry in found.entries] == ["Job"]
    assert "does not create the Deployment etcd" in found.notes[0]


def gpu_claim(request, **devices):
    spec = {"spec": {"devices": {"requests": [{"name": "gpu"} | request]} | devices}}
    return manifest("resource.k8s.io/v1", "ResourceClaimTemplate", spec, name="gpus")


def claiming(*names, **resources):
    claims = [{"name": name, "resourceClaimTemplateName": "gpus"} for name in names]
    used = {"claims": [{"name": name} for name in names]} | resources
    return indexed_job(pod(0, resources=used, spec={"resourceClaims": claims}))


THREE = {"deviceClassName": "gpu.nvidia.com", "count": 3}


@pytest.mark.parametrize("asked", [THREE, {"exactly": THREE}])
def test_claims_for_whole_gpus_become_a_limit(asked):
    found = read(gpu_claim(asked), claiming("a", "b", limits={"cpu": 2}))
    (entry,) = found.entries
    made = entry.spec.roles[0].template["spec"]
    assert (entry.gpus, found.notes, "resourceClaims" in made) == (12, [], False)
    assert made["containers"][0]["resources"] == {"limits": {"cpu": 2, "nvidia.com/gpu": 6}}


@pytest.mark.parametrize(
    ("claim", "job", "said"),
    [
        (gpu_claim(THREE | {"allocationMode": "All"}), claiming("a"), "a plain count"),
        (gpu_claim(THREE | {"selectors": [{"cel": {}}]}), claiming("a"), "a plain count"),
        (gpu_claim(THREE, config=[{"opaque": {}}]), claiming("a"), "a plain count"),
        (gpu_claim({"deviceClassName": "mig.nvidia.com"}), claiming("a"), "a plain count"),
        (gpu_claim(THREE), claiming("a", **FOUR), "both by a claim and by a limit"),
        (gpu_claim(THREE), claiming("a", claims=[]), "no container uses the claim 'a'"),
    ],
)
def test_a_claim_that_is_more_than_a_count_is_refused(claim, job, said):
    with pytest.raises(InputError, match=said):
        read(claim, job)


def test_a_kind_that_an_operator_adds_is_read_by_its_row():
    rules = PodSetRule("spec.queen", name="queen"), PodSetRule("spec.bee", count="spec.bees")
    row = WorkloadKind("example.org/v1", "Swarm", "swarms", rules, ends_with="queen")
    tree = manifest("example.org/v1", "Swarm", {"queen": pod(0), "bee": pod(2), "bees": 3})
    (entry,) = read_jobs(json.dumps(tree), "m.json", [row]).entries
    assert (entry.gpus, roles(entry.spec)) == (6, [("queen", 0, True), ("worker", 2, False)])
