"""What job a manifest becomes, and what is said of the parts that it loses."""

import json
import random

import pytest
import yaml
from msgspec.structs import replace

from spanloom.manifests import read_jobs
from spanloom_gateway.core.decide.validation import check_job
from spanloom_gateway.core.decide.worker_sets import worker_sets_of
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.job import Accelerator, PerWorker, Readiness, Rollout
from tests.support.fuzzing import SEED, TIMES, damaged_tree
from tests.support.manifests import (
    from_field,
    indexed_job,
    job_set,
    job_spec,
    leader_worker_set,
    manifest,
    mpi_job,
    pod,
    pytorch_job,
    ray_job,
    train_job,
    volcano_job,
)

KUEUE = "kueue.x-k8s.io/"
REQUIRED = f"{KUEUE}podset-required-topology"
SERVER = pod(
    4,
    ports=[{"containerPort": 8000}, {"name": "metrics", "containerPort": 9090}],
    readinessProbe={"httpGet": {"port": 8000, "path": "/health"}, "periodSeconds": 5},
)
WORKLOADS = {
    "PyTorchJob": pytorch_job(pod(4), pod(4), workers=3),
    "Job": indexed_job(pod(4), pods=4),
    "JobSet": job_set(a=(1, job_spec(pod(4), 2)), b=(2, job_spec(pod(4), 1))),
    "LeaderWorkerSet": leader_worker_set(SERVER, pod(4), replicas=2),
}

RICH_POD = pod(
    annotations={
        REQUIRED: "rack",
        f"{KUEUE}podset-slice-required-topology": "a",
        f"{KUEUE}podset-slice-size": "1",
    },
    spec={
        "initContainers": [{"name": "i"}],
        "subdomain": "s",
        "nodeSelector": {"nvidia.com/gpu.product": "H100"},
    },
    args=["train-0.s"],
    env=[{"name": "A", "value": "b"}, from_field("C", "metadata.name")],
    ports=[{"name": "http", "containerPort": 80}],
    readinessProbe={"httpGet": {"port": "http"}},
)
RICH = {
    "MPIJob": mpi_job(RICH_POD, pod(volumeMounts=[{"name": "v"}], spec={"volumes": [{"name": "v"}]})),
    "RayJob": ray_job(RICH_POD, RICH_POD, runtimeEnvYAML="pip: [a]"),
    "TrainJob": train_job(
        "mlx-distributed", numNodes=2, env=[{"name": "A"}], resourcesPerNode={"limits": {}}
    ),
    "Volcano": volcano_job({"mpi": ["--worker=a"]}, a=(2, RICH_POD)),
    "Deployment": manifest("apps/v1", "Deployment", {"template": RICH_POD}),
    "Pod": manifest("v1", "Pod", RICH_POD["spec"], annotations={f"{KUEUE}pod-group-total-count": "1"}),
    "PyTorchJob": pytorch_job(RICH_POD, RICH_POD, nprocPerNode="2", elasticPolicy={"minReplicas": 1}),
    "Job": indexed_job(RICH_POD, metadata={"labels": {f"{KUEUE}max-exec-time-seconds": "9"}}),
    "JobSet": job_set(spec={"coordinator": {"replicatedJob": "a"}}, a=(2, job_spec(RICH_POD))),
    "LeaderWorkerSet": leader_worker_set(
        RICH_POD, RICH_POD, rolloutStrategy={"rollingUpdateConfiguration": {"maxSurge": "1%"}}
    ),
}


def read(*trees):
    return read_jobs(yaml.safe_dump_all(trees, sort_keys=False), "m.yaml")


def spec_of(tree):
    (entry,) = read(tree).entries
    check_job(replace(entry.spec, worker_sets=worker_sets_of(entry.spec)))
    return entry.spec


def unmet(*trees):
    """The last key of each place that is named."""
    return [note.split(": ")[1].rpartition(", ")[2].rpartition(".")[2] for note in read(*trees).notes]


@pytest.mark.parametrize("kind", WORKLOADS)
def test_a_plain_manifest_is_honoured_whole_in_yaml_and_in_json(kind):
    found = read(WORKLOADS[kind])
    (entry,) = found.entries
    assert (entry.kind, entry.gpus, entry.workers, found.notes) == (kind, 16, 4, [])
    assert read_jobs(json.dumps(WORKLOADS[kind]), "m.json") == found
    check_job(entry.spec)


def test_the_master_is_worker_zero_wherever_it_is_written():
    spec = spec_of(pytorch_job(pod(image="m"), pod(image="w")))
    roles = [
        (role.name, role.workers, role.template["spec"]["containers"][0]["image"]) for role in spec.roles
    ]
    assert roles == [("master", 1, "m"), ("worker", None, "w")]


def test_a_worker_is_booked_what_the_whole_pod_needs():
    sidecar = {"name": "logs", "resources": {"requests": {"cpu": "500m"}, "limits": {"memory": "512Mi"}}}
    main = {"name": "main", "resources": {"limits": {"amd.com/gpu": "2", "cpu": 3, "memory": "1Gi"}}}
    fetch = {"name": "fetch", "resources": {"requests": {"memory": "8Gi"}}}
    selector = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}
    written = {"containers": [sidecar, main], "initContainers": [fetch], "nodeSelector": selector}
    spec = spec_of(indexed_job({"spec": written}))
    assert (spec.gpus, spec.per_worker) == (4, PerWorker(3.5, 8))
    assert spec.accelerator == Accelerator("amd", ("MI300X",))
    assert [each["name"] for each in spec.roles[0].template["spec"]["containers"]] == ["main", "logs"]


def test_roles_that_differ_have_their_own_sizes():
    spec = spec_of(pytorch_job(pod(resources={"requests": {"cpu": 2}}), pod(8)))
    sizes = [(role.gpus_per_worker, role.per_worker.cpus) for role in spec.roles]
    assert (spec.gpus, spec.workers, sizes) == (16, 3, [(0, 2), (8, 0)])
    selective = spec_of(pytorch_job(pod(spec={"nodeSelector": {"pool": "a"}}), pod()))
    assert [role.gpus_per_worker for role in selective.roles] == [1, 1]


def test_a_success_policy_says_whose_exit_ends_the_job():
    policy = {"successPolicy": {"operator": "All", "targetReplicatedJobs": ["a"]}}
    spec = spec_of(job_set(spec=policy, a=(1, job_spec(pod(0), 1)), b=(1, job_spec(pod()))))
    assert [role.ends_job for role in spec.roles] == [True, False]


def test_limits_and_restarts_carry_over():
    jobs = job_spec(
        pod(spec={"terminationGracePeriodSeconds": 90}), backoffLimit=1, activeDeadlineSeconds=600
    )
    spec = spec_of(job_set(spec={"failurePolicy": {"maxRestarts": 2}}, a=(1, jobs)))
    assert (spec.retries, spec.time_limit_s, spec.checkpoint_grace_s) == (5, 600, 90)


@pytest.mark.parametrize(
    ("command", "least", "named"), [("torchrun", 16, []), ("t --nnodes=4", None, ["minReplicas"])]
)
def test_an_elastic_job_shrinks_unless_its_command_fixes_its_size(command, least, named):
    tree = pytorch_job(
        None, pod(8, command=command.split()), 4, elasticPolicy={"minReplicas": 2, "maxReplicas": 4}
    )
    assert (spec_of(tree).min_gpus, unmet(tree)) == (least, named)


def test_a_job_that_runs_in_waves_becomes_an_array():
    tree = indexed_job(pod(2), completions=50)
    spec = spec_of(tree)
    assert (spec.array, spec.gpus, spec.workers, unmet(tree)) == (50, 2, 1, ["parallelism"])


def test_a_leader_worker_set_becomes_a_service():
    rolling = {"rollingUpdateConfiguration": {"maxSurge": "25%", "maxUnavailable": "25%"}}
    spec = spec_of(leader_worker_set(SERVER, pod(4), size=3, replicas=6, rolloutStrategy=rolling))
    assert (spec.kind, spec.replicas, spec.gpus, spec.rollout) == ("service", 6, 12, Rollout(2, 1))
    assert spec.ports == {"port-8000": 8000, "metrics": 9090}
    assert spec.readiness == Readiness("/health", "port-8000", 5, 1, 3)


@pytest.mark.parametrize(
    ("label", "level"),
    [
        ("example.org/topology-rack", "rack"),
        ("cloud.google.com/gce-topology-subblock", "subblock"),
        ("topology.k8s.aws/network-node-layer-2", "layer-2"),
        ("fabric.topograph.run/tier-0", "leaf"),
        ("kubernetes.io/hostname", "node"),
        ("nvidia.com/gpu.clique", "island"),
    ],
)
def test_a_required_topology_becomes_a_bound(label, level):
    spec = spec_of(indexed_job(pod(annotations={REQUIRED: label, "kept": "yes"})))
    assert spec.within == level
    assert spec.roles[0].template["metadata"]["annotations"].keys() & {REQUIRED, "kept"} == {"kept"}


def test_kueues_labels_become_the_tenant_the_class_and_the_time_limit():
    labels = {"queue-name": "llm", "priority-class": "inference", "max-exec-time-seconds": "90"}
    metadata = {"labels": {KUEUE + key: value for key, value in labels.items()}}
    tree = indexed_job(pod(), metadata=metadata, suspend=True)
    spec = spec_of(tree)
    assert (spec.tenant, spec.job_class, spec.time_limit_s, unmet(tree)) == ("llm", "inference", 90, [])


def test_each_job_of_a_set_can_be_bound_to_a_rack():
    template = pod(8, annotations={f"{KUEUE}podset-slice-required-topology": "example.org/rack"})
    spec = spec_of(job_set(a=(3, job_spec(template, 2))))
    assert (spec.gpus, spec.parallelism.context, spec.groups_within) == (48, 16, {"context": "rack"})


def test_a_job_that_needs_dns_for_its_peers_stays_in_one_cluster():
    def within(host):
        return spec_of(job_set(a=(1, job_spec(pod(args=[host]))))).within

    assert (within("train-a-0-0.train:1"), within("train-a-0-1.train")) == (None, "cluster")


@pytest.mark.parametrize(
    ("tree", "named"),
    [
        (
            indexed_job(pod(), ttlSecondsAfterFinished=0, paralelism=3),
            ["ttlSecondsAfterFinished", "paralelism"],
        ),
        (indexed_job(pod(), suspend=True), ["spec"]),
        (
            indexed_job(pod() | {"metadata": {"finalizers": ["a"]}, "volumes": [{}]}),
            ["finalizers", "volumes"],
        ),
        (indexed_job(pod(), metadata={"namespace": "lab", "labels": {"team": "a"}}), ["namespace", "team"]),
        (
            indexed_job(pod(spec={"schedulerName": "volcano", "priorityClassName": "x"})),
            ["schedulerName", "priorityClassName"],
        ),
        (indexed_job(pod(image="${IMAGE}", env=[{"name": "A", "value": "$TOKEN"}])), ["image", "value"]),
        (job_set(spec={"successPolicy": {"operator": "Any"}}, a=(2, job_spec(pod()))), ["successPolicy"]),
        (pytorch_job(pod(), pod(annotations={REQUIRED: "rack"})), ["io/podset-required-topology"]),
        (leader_worker_set(None, pod(), startupPolicy="LeaderReady"), ["startupPolicy"]),
        (
            leader_worker_set(pod(ports=[{"containerPort": 80}], readinessProbe={"exec": {}}), pod()),
            ["readinessProbe"],
        ),
    ],
)
def test_whatever_is_not_honoured_is_named(tree, named):
    assert unmet(tree) == named


def test_other_objects_are_named_unless_the_edge_makes_them():
    headless = manifest("v1", "Service", {"clusterIP": "None"}, name="peers")
    trees = headless, indexed_job(pod(spec={"subdomain": "peers"})), manifest("v1", "ConfigMap", {}, name="c")
    text = yaml.safe_dump_all(trees, sort_keys=False)
    line = text.splitlines().index("kind: ConfigMap") + 1
    assert read_jobs(text, "m.yaml").notes == [
        f"m.yaml: line {line}, kind: not honoured: Spanloom does not create the ConfigMap c; use kubectl"
    ]


def test_a_list_that_was_saved_from_a_cluster_reads_as_the_original():
    uid = {"batch.kubernetes.io/controller-uid": "0a"}
    template = pod(4, spec={"schedulerName": "default-scheduler"})
    template["metadata"] |= {"labels": uid, "creationTimestamp": None}
    kept = {"selector": {"matchLabels": uid}, "manualSelector": False, "podReplacementPolicy": "Failed"}
    saved = indexed_job(template, 4, {"uid": "0a", "namespace": "default", "labels": uid}, **kept)
    listed = {"apiVersion": "v1", "kind": "List", "items": [saved | {"status": {"active": 4}}]}
    assert read(listed) == read(WORKLOADS["Job"])


def test_yaml_is_read_as_kubernetes_reads_it():
    volume = {"name": "v", "configMap": {"defaultMode": "MODE", "optional": "SWITCH"}}
    text = yaml.safe_dump(indexed_job(pod(spec={"volumes": [volume]})))
    (entry,) = read_jobs(text.replace("MODE", "0400").replace("SWITCH", "yes"), "m.yaml").entries
    (volume,) = entry.spec.roles[0].template["spec"]["volumes"]
    assert volume["configMap"] == {"defaultMode": 256, "optional": True}


@pytest.mark.parametrize(
    ("tree", "said"),
    [
        (pytorch_job(None, pod(), "$NODES"), r"line \d+, .*Worker.replicas: \$NODES is a placeholder"),
        (indexed_job(pod("${GPUS}")), r"nvidia.com/gpu: \$\{GPUS\} is a placeholder"),
        (indexed_job(pod(0.5)), "must be a whole number of GPUs"),
        (indexed_job(pod(resources={"limits": {"memory": "64GB"}})), "memory: '64GB' is not a quantity"),
        (indexed_job(pod(resources={"limits": {"nvidia.com/mig-1g.5gb": 1}})), "only whole GPUs"),
        (indexed_job(pod(0, spec={"resourceClaims": [{"name": "gpu"}]})), "resourceClaims: the edge claims"),
        (
            indexed_job({"spec": {"containers": pod()["spec"]["containers"] * 2}}),
            r"containers\[1\]: only one",
        ),
        (pytorch_job(pod(resources={"limits": {"amd.com/gpu": 1}}), pod()), "ask for amd and nvidia"),
        (job_set(a=(1, job_spec(pod(), completions=9))), "completions: a gang runs all its pods at once"),
        (manifest("example.org/v1", "Job", {}), "it holds Job of example.org/v1"),
    ],
)
def test_what_cannot_run_is_refused_with_its_place(tree, said):
    with pytest.raises(InputError, match=f"^m.yaml: .*{said}"):
        read(tree)


def test_a_file_may_hold_several_jobs_and_an_error_has_the_right_line():
    text = "name: a\ngpus: 8\n---\nname: b\ngpus: 4\n"
    assert [entry.spec.name for entry in read_jobs(text, "j.yaml").entries] == ["a", "b"]
    with pytest.raises(InputError, match=r"j\.yaml: line 2, gpus: must be a whole number"):
        read_jobs(text.replace("8", "many"), "j.yaml")


@pytest.mark.parametrize("kind", RICH)
def test_a_damaged_manifest_is_read_or_refused(kind):
    randomness, refused = random.Random(SEED), 0
    for _ in range(200 * TIMES):
        try:
            read_jobs(json.dumps(damaged_tree(RICH[kind], randomness)), "m.json")
        except InputError:
            refused += 1
    assert 0 < refused < 200 * TIMES


@pytest.mark.parametrize(
    ("tree", "is_warned"),
    [
        (pytorch_job(None, pod(), elasticPolicy={"maxRestarts": 1}), False),
        (pytorch_job(None, pod(), elasticPolicy={"rdzvBackend": "c10d"}), True),
        (indexed_job(pod(command=["torchrun", "--rdzv-backend", "c10d"])), True),
        (indexed_job(pod(command=["torchrun", "--rdzv-backend", "c10d"]), pods=1), False),
        ({"name": "j", "gpus": 16, "command": ["sh", "-c", "torchrun --rdzv_backend=c10d t.py"]}, True),
    ],
)
def test_a_gang_that_insists_on_a_dynamic_rendezvous_is_warned(tree, is_warned):
    notes = read_jobs(json.dumps(tree), "m.json").notes
    assert any("ranks the workers by address" in note for note in notes) == is_warned


def test_a_pods_overhead_is_booked_and_its_nics_and_further_claims_are_passed_on():
    claims = [{"name": "imex", "resourceClaimTemplateName": "channel"}]
    limits = {"nvidia.com/gpu": 8, "nvidia.com/hostdev": 4, "cpu": 2}
    template = pod(resources={"limits": limits}, spec={"overhead": {"cpu": "250m"}, "resourceClaims": claims})
    (entry,) = read_jobs(json.dumps(indexed_job(template)), "m.json").entries
    assert (entry.spec.per_worker.cpus, entry.spec.roles[0].template["spec"]["resourceClaims"]) == (
        2.25,
        claims,
    )
