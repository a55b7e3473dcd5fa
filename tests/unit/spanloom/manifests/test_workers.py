"""What each worker of a manifest is given, as a pod and as a local process."""

import json

import pytest

from spanloom.manifests import read_jobs
from spanloom_edge.backends.kubernetes.discovery import Access
from spanloom_edge.backends.kubernetes.pods import admission, builder, identity
from spanloom_edge.backends.kubernetes.pods.devices import Node
from spanloom_edge.backends.kubernetes.pods.inputs import BuildContext
from spanloom_edge.backends.local.containers import command_and_environment, why_roles_unsupported
from spanloom_edge.core.environment import worker_variables
from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import Rendezvous
from spanloom_schemas.spec.edge import Advertise, EdgeConfig
from spanloom_schemas.spec.hardware import Profile, Wiring
from spanloom_schemas.wire.assignments import Program, Serving, Step
from tests.support.edge_parts import attempt, gang, part
from tests.support.manifests import (
    from_field,
    indexed_job,
    job_set,
    job_spec,
    leader_worker_set,
    pod,
    pytorch_job,
)

CONFIG = EdgeConfig("west", "a", Advertise("edge"), "active", namespaces={"*": "jobs"})
HOLD = identity.PodSet("west", "a", attempt("j"), Position("log", 1, 5), "jobs", "train-1", "secret")
NODE = Node("n0", Profile(Wiring(8), "nvidia", "H100"), Access("nvidia.com/gpu", None, {}), {}, {})
FIRST = "192.0.2.1"


def part_of(tree, **fields):
    (entry,) = read_jobs(json.dumps(tree), "m.json").entries
    spec = entry.spec
    whole = gang(
        ("n0",) * spec.workers, program=Program(roles=spec.roles), per_worker=spec.per_worker, **fields
    )
    return part("j", Step.RUN, whole, rendezvous=Rendezvous(FIRST, 29500))


def built(tree, worker, **fields):
    return builder.build_pod(BuildContext(part_of(tree, **fields), HOLD, "url", CONFIG), worker, NODE)


def process(tree, worker, **fields):
    whole = part_of(tree, **fields)
    return command_and_environment(whole, worker, worker_variables(whole, worker, "nvidia", "url"))


def test_a_pytorch_job_gets_the_operators_variables_and_names():
    worker = pod(
        env=[{"name": "RANK", "value": "9"}], ports=[{"name": "pytorchjob-port", "containerPort": 7}]
    )
    tree = pytorch_job(worker, worker, nprocPerNode="4")
    wanted = {
        "RANK": "2",
        "WORLD_SIZE": "12",
        "MASTER_ADDR": FIRST,
        "MASTER_PORT": "7",
        "PET_MASTER_PORT": "7",
    }
    wanted |= {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_NPROC_PER_NODE": "4", "PYTHONUNBUFFERED": "1"}
    assert process(tree, 2)[1].items() >= wanted.items()
    made = built(tree, 2).pod
    assert (made["spec"]["hostname"], made["spec"]["subdomain"]) == ("train-worker-1", "train")
    assert made["spec"]["dnsConfig"] == {"searches": ["train.jobs.svc.cluster.local"]}
    assert made["metadata"]["labels"]["training.kubeflow.org/replica-index"] == "1"


def test_an_elastic_job_meets_at_worker_zero():
    policy = {"maxRestarts": 3, "rdzvConf": [{"key": "timeout", "value": "9"}]}
    wanted = {
        "PET_RDZV_ENDPOINT": f"{FIRST}:23456",
        "PET_RDZV_BACKEND": "static",
        "PET_RDZV_CONF": "timeout=9",
    }
    variables = process(pytorch_job(None, pod(), elasticPolicy=policy), 1)[1]
    assert variables.items() >= (wanted | {"PET_MAX_RESTARTS": "3"}).items()


def test_a_job_sets_pods_are_numbered_by_job_and_by_pod():
    tree = job_set(a=(1, job_spec(pod(), 1)), b=(2, job_spec(pod(), 2)))
    made = [built(tree, worker).pod for worker in range(5)]
    hosts = ["train-a-0-0", "train-b-0-0", "train-b-0-1", "train-b-1-0", "train-b-1-1"]
    assert [each["spec"]["hostname"] for each in made] == hosts
    labels = made[3]["metadata"]["labels"]
    keys = "job-index", "job-global-index", "global-replicas", "replicatedjob-name", "restart-attempt"
    assert [labels[f"jobset.sigs.k8s.io/{key}"] for key in keys] == ["1", "2", "3", "b", "0"]
    assert [process(tree, worker)[1]["JOB_COMPLETION_INDEX"] for worker in range(5)] == list("00101")


@pytest.mark.parametrize(
    ("written", "given"),
    [
        ("--addr=train-a-0-0.train", f"--addr={FIRST}"),
        ("tcp://train-a-0-0.train.lab.svc.cluster.local:7", f"tcp://{FIRST}:7"),
        ("train-a-0-0:7", f"{FIRST}:7"),
        ("$(BOSS)", FIRST),
        ("[ $(hostname) = train-a-0-0 ]", "[ $(hostname) = train-a-0-0 ]"),
        ("my-train-a-0-0.train train-a-0-0.trainer", "my-train-a-0-0.train train-a-0-0.trainer"),
    ],
)
def test_worker_zeros_name_becomes_its_address_only_where_it_is_one(written, given):
    boss = from_field("BOSS", "metadata.labels['jobset.sigs.k8s.io/coordinator']")
    jobs = job_spec(pod(command=[written], env=[boss]))
    assert process(job_set(spec={"coordinator": {"replicatedJob": "a"}}, a=(1, jobs)), 1)[0] == (given,)


def test_a_replicas_pods_know_their_leader():
    tree, serving = (
        leader_worker_set(None, pod(), size=3, replicas=5),
        Serving("s", "train", 1, {}, replica=4),
    )
    wanted = {"LWS_LEADER_ADDRESS": FIRST, "LWS_GROUP_SIZE": "3", "LWS_WORKER_INDEX": "2"}
    assert process(tree, 2, serving=serving)[1].items() >= wanted.items()
    hosts = [built(tree, worker, serving=serving).pod["spec"]["hostname"] for worker in range(3)]
    assert hosts == ["train-4", "train-4-1", "train-4-2"]


def test_an_array_members_index_is_its_completion_index():
    variables = process(indexed_job(pod(), completions=9), 0, array=(7, 9))[1]
    assert (variables["JOB_COMPLETION_INDEX"], variables["SPANLOOM_ARRAY_SIZE"]) == ("7", "9")


def test_a_generated_name_is_the_jobs_own_in_the_cluster():
    tree = job_set({"name": None, "generateName": "run-"}, a=(1, job_spec(pod())))
    assert [built(tree, worker).peers is None for worker in (0, 1)] == [False, True]
    assert built(tree, 0).peers["metadata"]["name"] == "run-j"


def test_a_template_keeps_its_own_variables_and_requests():
    own = [{"name": "WORLD_SIZE", "value": "2"}, {"name": "SPANLOOM_JOB_ID", "value": "forged"}]
    template = pod(0, env=own, resources={"limits": {"cpu": 1}})
    template["spec"]["containers"].append({"name": "side", "resources": {"requests": {"cpu": 2}}})
    main, side = built(indexed_job(template), 1).pod["spec"]["containers"]
    variables = [(each["name"], each.get("value")) for each in main["env"]]
    assert [each for each in variables if each[0] in ("WORLD_SIZE", "SPANLOOM_JOB_ID")] == [
        ("SPANLOOM_JOB_ID", "j"),
        ("WORLD_SIZE", "2"),
    ]
    assert "cpu" not in main["resources"]["requests"]
    names = [each["name"] for each in side["env"]]
    assert names.index("SPANLOOM_ROLE_INDEX") < names.index("JOB_COMPLETION_INDEX")


@pytest.mark.parametrize(
    "change", [{"spec": {"hostPID": True}}, {"metadata": {"labels": {"spanloom.io/subdomain": "other"}}}]
)
def test_every_role_is_held_to_the_operators_policy(change):
    template = {key: value | change.get(key, {}) for key, value in pod().items()}
    refusal = admission.admit(part_of(pytorch_job(pod(), template)).gang, CONFIG, {"n0": NODE})
    assert refusal.reason.code == "template_forbidden"


def test_the_local_backend_says_what_it_cannot_run():
    def said(template):
        return why_roles_unsupported(part_of(indexed_job(template)).gang.program)

    assert said(pod(command=["true"])) is None
    assert "`command`" in said(pod(args=["true"]))
    assert "secrets" in said(pod(command=["true"], envFrom=[{"secretRef": {"name": "s"}}]))
