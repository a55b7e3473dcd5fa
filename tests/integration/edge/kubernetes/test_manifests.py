"""Manifests that were written for other controllers, submitted as they are."""

import sys

import yaml

from tests.support.kube_region import PODS, SERVICES, eventually
from tests.support.manifests import from_field, job_set, job_spec, leader_worker_set, pod, pytorch_job
from tests.support.nats import free_port

# Every worker sends its words to worker 0, which prints them all.
_MEET = """
import socket, sys, time
(host, port), rank, size, words = sys.argv[1].split(":"), sys.argv[2], int(sys.argv[3]), sys.argv[4]
if rank == "0":
    with socket.create_server((host, int(port))) as server:
        print(words, *sorted(server.accept()[0].recv(99).decode() for _ in range(size - 1)))
    sys.exit()
while True:
    try:
        sys.exit(socket.create_connection((host, int(port))).sendall(words.encode()))
    except ConnectionRefusedError:
        time.sleep(0.05)
"""


def meeting(*arguments, gpus=8, **container):
    return pod(gpus, command=[sys.executable, "-S", "-c", _MEET], args=list(arguments), **container)


def submit(region, folder, tree, *options):
    (folder / "manifest.yaml").write_text(yaml.safe_dump(tree))
    with region.command("submit", str(folder / "manifest.yaml"), *options) as command:
        return command.stdout.read(), command.wait()


def test_a_pytorch_job_spans_both_clusters_with_a_template_for_each_role(region, tmp_path):
    ports = [{"name": "pytorchjob-port", "containerPort": free_port()}]
    master, worker = (
        meeting("$(MASTER_ADDR):$(MASTER_PORT)", "$(RANK)", "$(WORLD_SIZE)", f"{role}$(RANK)", ports=ports)
        for role in "mw"
    )
    assert submit(region, tmp_path, pytorch_job(master, worker, 3), "--follow") == ("m0 w1 w2 w3\n", 0)
    selector = "?labelSelector=training.kubeflow.org/job-name%3Dtrain"
    hosts = [[pod["spec"]["hostname"] for pod in site.api.items(PODS + selector)] for site in region.sites]
    assert sorted(map(sorted, hosts)) == [
        ["train-master-0", "train-worker-0"],
        ["train-worker-1", "train-worker-2"],
    ]


def test_a_job_set_finds_its_first_pod_by_name_and_a_second_run_shares_the_service(region, tmp_path):
    rank = from_field("RANK", "metadata.annotations['jobset.sigs.k8s.io/job-global-index']")
    address = f"set-lead-0-0.set:{free_port()}"
    lead, rest = (
        job_spec(meeting(address, "$(RANK)", "3", f"{role}$(RANK)", gpus=2, env=[rank]), 1) for role in "lr"
    )
    tree = job_set({"name": "set"}, lead=(1, lead), rest=(2, rest))
    for _ in range(2):
        assert submit(region, tmp_path, tree, "--cluster", "b", "--follow") == ("l0 r1 r2\n", 0)
    service = region.b.api.call("GET", f"{SERVICES}/set")
    assert (service["spec"]["clusterIP"], len(service["metadata"]["ownerReferences"])) == ("None", 2)
    ((label, value),) = service["spec"]["selector"].items()
    named = {
        f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}"
        for pod in region.b.api.items(f"{PODS}?labelSelector={label}%3D{value}")
    }
    assert named == {"set-lead-0-0.set", "set-rest-0-0.set", "set-rest-1-0.set"}


def test_a_leader_worker_set_is_served_and_someone_elses_service_is_left_alone(region, tmp_path):
    theirs = {"metadata": {"name": "chat"}, "spec": {"clusterIP": "None"}}
    region.a.api.call("POST", SERVICES, theirs)
    serve = [
        sys.executable,
        "-m",
        "http.server",
        "-d",
        str(tmp_path),
        "-b",
        "$(LWS_LEADER_ADDRESS)",
        "$(PORT)",
    ]
    leader = pod(4, command=serve, ports=[{"containerPort": free_port()}])
    tree = leader_worker_set(leader, pod(4, command=["sleep", "300"]), metadata={"name": "chat"}, replicas=2)
    assert submit(region, tmp_path, tree, "--cluster", "a", "--wait")[1] == 0
    hosts = eventually(lambda: sorted(pod["spec"]["hostname"] for pod in region.a.pods()))
    assert hosts == ["chat-0", "chat-0-1", "chat-1", "chat-1-1"]
    assert not region.a.api.call("DELETE", f"{SERVICES}/chat")["metadata"].keys() & {
        "labels",
        "ownerReferences",
    }
