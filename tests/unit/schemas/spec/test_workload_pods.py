"""What the table of kinds finds in an object, and in a pod's labels."""

import msgspec
import pytest

from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.workload_kinds import KINDS, PodSetRule, WorkloadKind, find_kind
from spanloom_schemas.spec.workload_pods import pod_sets_of, rank_of
from tests.support.manifests import job_set, job_spec, leader_worker_set, manifest, pod, pytorch_job


def row(tree):
    return find_kind(tree["apiVersion"], tree["kind"])


def sizes(tree, kind=None):
    return [(pods.name, pods.count, pods.resources().gpus) for pods in pod_sets_of(kind or row(tree), tree)]


def rank(tree, prefix, **labels):
    labels = {f"{prefix}/{key.replace('_', '-')}": value for key, value in labels.items()}
    return rank_of(row(tree), pod_sets_of(row(tree), tree), labels)


def test_the_table_could_have_been_written_by_an_operator():
    assert msgspec.json.decode(msgspec.json.encode(KINDS), type=tuple[WorkloadKind, ...]) == KINDS


def test_pod_sets_come_in_the_order_of_their_ranks():
    assert sizes(pytorch_job(pod(0), pod(4))) == [("master", 1, 0), ("worker", 2, 4)]
    assert sizes(leader_worker_set(None, pod(2), size=3)) == [("leader", 1, 2), ("worker", 2, 2)]
    assert sizes(job_set(a=(0, job_spec(pod())), b=(3, job_spec(pod(), 4, completions=2)))) == [("b", 6, 1)]


@pytest.mark.parametrize(
    ("group", "count"),
    [
        ({"replicas": 3, "numOfHosts": 2}, 6),
        ({"minReplicas": 2}, 2),
        ({"replicas": 9, "maxReplicas": 4}, 4),
        ({"replicas": 3, "suspend": True}, 0),
    ],
)
def test_a_ray_group_is_counted_as_its_operator_would(group, count):
    groups = [{"groupName": "g", "template": pod()} | group]
    tree = manifest(
        "ray.io/v1", "RayCluster", {"headGroupSpec": {"template": pod(0)}, "workerGroupSpecs": groups}
    )
    assert sum(pods for _, pods, _ in sizes(tree)) == 1 + count


def test_a_pods_labels_give_its_rank():
    tree, prefix = pytorch_job(pod(), pod()), "training.kubeflow.org"
    assert [rank(tree, prefix, replica_type="worker", replica_index=i) for i in "012x"] == [1, 2, None, None]
    assert rank(leader_worker_set(None, pod(), 3), "leaderworkerset.sigs.k8s.io", worker_index="2") == 2
    roles = {"Worker": {"replicas": 2, "template": pod()}, "Launcher": {"template": pod()}}
    tree = manifest("kubeflow.org/v2beta1", "MPIJob", {"mpiReplicaSpecs": roles, "runLauncherAsWorker": True})
    assert [rank(tree, prefix, job_role="worker", replica_index=i) for i in "012"] == [None, 1, 2]


def test_an_operator_can_add_a_kind():
    added = WorkloadKind("example.org/v1", "Swarm", "swarms", (PodSetRule("spec.bee", count="spec.bees"),))
    assert find_kind("example.org/v2", "Swarm", [added]) is added
    assert sizes({"spec": {"bee": pod(2), "bees": 5}}, added) == [("worker", 5, 2)]
    with pytest.raises(InputError, match=r"spec\.bees: must be a whole number"):
        sizes({"spec": {"bee": pod(2), "bees": -1}}, added)
