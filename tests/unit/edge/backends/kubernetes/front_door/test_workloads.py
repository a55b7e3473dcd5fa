import itertools

import pytest

from spanloom_edge.backends.kubernetes.front_door.objects import KEY, Watched, WatchedPod
from spanloom_edge.backends.kubernetes.front_door.plans import plan_of
from spanloom_edge.backends.kubernetes.front_door.store import watched_kinds
from spanloom_edge.backends.kubernetes.front_door.workloads import workloads_of
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.edge import FrontDoor
from spanloom_schemas.spec.workload_kinds import POD_GROUP_NAME, PodSetRule, WorkloadKind, find_kind
from tests.support.kube_operators import indexed_job, pod_of, template

_UIDS = itertools.count()
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
KUBEFLOW, LWS = "training.kubeflow.org/", "leaderworkerset.sigs.k8s.io/"


def stored(tree, wrap=Watched, extra=()):
    added = {"uid": f"uid-{next(_UIDS)}", "namespace": "team", "creationTimestamp": "2026-01-01T00:00:00Z"}
    kind = find_kind(tree.get("apiVersion", "v1"), tree["kind"], extra)
    return wrap(kind, tree | {"metadata": tree["metadata"] | added | {"resourceVersion": "1"}})


def owner(api_version, kind, spec, extra=(), **metadata):
    tree = {"apiVersion": api_version, "kind": kind, "metadata": {"name": "it"} | metadata, "spec": spec}
    return stored(tree, extra=extra)


def child(parent, tree):
    return stored(pod_of(parent.tree, "child", {}, tree))


def pod(parent, labels=None, written=None, **status):
    tree = pod_of(parent.tree, "pod", labels or {}, written or template())
    for container in tree["spec"]["containers"]:  # as the API server defaults them
        container["resources"] = {"requests": container.get("resources", {}).get("limits", {})}
    return stored(tree | {"kind": "Pod", "status": status}, WatchedPod)


def found(*objects, extra=()):
    pods = [each for each in objects if isinstance(each, WatchedPod)]
    owners = {each.uid: each for each in objects if not isinstance(each, WatchedPod)}
    return list(workloads_of(pods, owners, watched_kinds(FrontDoor(kinds=extra)), plan_of))


def ray(**keys):
    workers = [{"groupName": "gpu", "replicas": 2, "template": template()}]
    return {"headGroupSpec": {"template": template(0)}, "workerGroupSpecs": workers} | keys


def torch(**keys):
    roles = {"Worker": {"replicas": 2, "template": template()}, "Master": {"template": template()}}
    return owner("kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": roles} | keys)


def job_with(**spec):
    return stored(indexed_job("it", pod=template(**spec)))


@pytest.mark.parametrize(
    ("refused", "cause"),
    [
        (owner("ray.io/v1", "RayCluster", ray(enableInTreeAutoscaling=True)), "cannot scale itself"),
        (owner("ray.io/v1", "RayCluster", ray(workerGroupSpecs=ray()["workerGroupSpecs"] * 2)), "same name"),
        (torch(elasticPolicy={"minReplicas": 1}), "spec.elasticPolicy"),
        (owner("ray.io/v1", "RayJob", {"rayClusterSpec": ray()}), "shutdownAfterJobFinishes"),
        (
            stored(indexed_job("it", annotations={"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"})),
            "`within`",
        ),
        (job_with(affinity={"podAffinity": {REQUIRED: [{"topologyKey": "rack"}]}}), "could contradict"),
        (job_with(gpus=0, resourceClaims=[{"name": "gpus"}]), "cannot count the GPUs in resourceClaims"),
        (
            owner("batch/v1", "Job", {"template": template()}, labels={"kueue.x-k8s.io/queue-name": "q"}),
            "Kueue",
        ),
        (owner("v1", "Pod", template()["spec"], labels={POD_GROUP_NAME: "g"}), "must state its size"),
        (stored(indexed_job("it", pods=10**6)), "from 1 to 32,768 pods"),
        (stored(indexed_job("it", annotations={"spanloom.io/options": "{"})), "spanloom.io/options"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(refused, cause):
    with pytest.raises(InputError, match=cause):
        plan_of(refused, refused)


def test_commands_and_variables_stay_out_of_the_job_and_a_long_grace_goes_in():
    job = job_with(script="hidden", env=[{"name": "A", "value": "hidden"}], terminationGracePeriodSeconds=90)
    file = plan_of(job, job).job
    assert "hidden" not in str(file)
    assert (file["gpus"], file["workers"], file["checkpoint_grace_s"]) == (16, 2, 90)


def test_a_pod_whose_owner_has_another_uid_belongs_to_nothing():
    assert not found(job_with(), pod(job_with()))


def test_a_key_that_was_copied_from_another_object_is_not_its_own():
    job = stored(indexed_job("it", annotations={KEY: "workload/uid-other/1/2"}))
    assert [each.key for each in found(job)] == [None]


def test_a_gang_with_an_ungated_pod_or_one_of_another_size_is_refused():
    job = job_with()
    assert found(job, pod(job))[0].problem is None
    assert "no scheduling gate" in found(job, pod(job), pod(job, written=template(gates=())))[0].problem
    assert "4 GPUs" in found(job, pod(job, written=template(4)))[0].problem


def test_a_resumed_job_waits_only_for_the_pods_that_have_not_succeeded():
    job = job_with()
    assert found(job, pod(job))[0].missing_pods().startswith("only 1 of its 2 pods can start")
    assert found(job, pod(job), pod(job, phase="Succeeded"))[0].missing_pods() is None


def test_a_train_job_is_suspended_itself_and_sized_by_its_job_set():
    train = owner("trainer.kubeflow.org/v1alpha1", "TrainJob", {})
    nodes = {"name": "node", "template": {"spec": indexed_job("", pods=3)["spec"]}}
    jobset = child(
        train,
        {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "spec": {"replicatedJobs": [nodes]}},
    )
    job = child(jobset, indexed_job("", pods=3))
    (workload,) = found(train, jobset, job, pod(job))
    assert (workload.owner, workload.plan.size) == (train, 3)


def test_pytorchs_master_is_worker_0():
    job = torch()
    pods = [
        pod(job, {f"{KUBEFLOW}replica-type": role, f"{KUBEFLOW}replica-index": index})
        for role, index in (("worker", "1"), ("master", "0"))
    ]
    (workload,) = found(job, *pods)
    assert [workload.place_of(each)[1] for each in pods] == [2, 0]


def test_a_gated_head_is_booked_with_no_gpus():
    cluster = owner("ray.io/v1", "RayCluster", ray())
    roles = plan_of(cluster, cluster).job["roles"]
    assert [(role["workers"], role["gpus_per_worker"]) for role in roles] == [(1, 0), (2, 8)]


@pytest.mark.parametrize("written", [template(0, gates=()), template(0, nodeSelector={"pool": "cpu"})])
def test_a_ray_job_books_its_clusters_workers_and_not_a_head_that_cannot_be_pinned(written):
    spec = ray(headGroupSpec={"template": written})
    job = owner("ray.io/v1", "RayJob", {"rayClusterSpec": spec, "shutdownAfterJobFinishes": True})
    cluster = child(job, {"apiVersion": "ray.io/v1", "kind": "RayCluster", "spec": spec})
    head, worker = (
        pod(cluster, {"ray.io/group": "headgroup"}, template(0)),
        pod(cluster, {"ray.io/group": "gpu"}),
    )
    (workload,) = found(job, cluster, head, worker)
    assert workload.owner == job
    assert (workload.place_of(head), workload.place_of(worker)) == ((range(0), None), (range(2), None))


def test_each_group_of_a_leader_worker_set_is_a_job():
    spec = {
        "replicas": 2,
        "startupPolicy": "LeaderReady",
        "leaderWorkerTemplate": {"size": 3, "workerTemplate": template()},
    }
    service = owner("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec)
    unwatched = Watched(service.kind, service.tree | {"apiVersion": "apps/v1", "kind": "StatefulSet"})
    leaders = [
        pod(unwatched, {f"{LWS}name": "it", f"{LWS}group-index": group, f"{LWS}worker-index": "0"})
        for group in "01"
    ]
    groups = found(service, *leaders)
    assert [(each.owner, each.plan.size, each.missing_pods()) for each in groups] == [(None, 3, None)] * 2
    assert len({each.key for each in groups}) == 2


def test_a_volcano_job_has_no_suspend_so_its_pods_carry_its_key():
    job = owner(
        "batch.volcano.sh/v1alpha1", "Job", {"tasks": [{"name": "t", "replicas": 2, "template": template()}]}
    )
    first = pod(job, {"volcano.sh/task-spec": "t", "volcano.sh/task-index": "1"})
    (workload,) = found(job, first)
    assert (workload.owner, workload.place_of(first)[1]) == (None, 1)
    assert first.uid in workload.key


def test_an_operator_can_add_a_kind():
    rule = PodSetRule("spec.pod", count="spec.size")
    extra = (WorkloadKind("example.org/v1", "Sweep", "sweeps", (rule,), suspend="spec.paused"),)
    sweep = owner("example.org/v1", "Sweep", {"pod": template(), "size": 5}, extra)
    assert found(sweep, pod(sweep), extra=extra)[0].plan.job["gpus"] == 40
