"""The table of Kubernetes workload kinds, which manifest translation and the edge both read.

A path is keys joined by dots, with a key that holds a dot in brackets: `metadata.labels[example.org/size]`.
The empty path is the object itself.
"""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from spanloom_schemas.values import Count, Document, Name

KeyPath = Annotated[str, Meta(pattern=r"^([\w-]+(\.[\w-]+|\[[^\[\]]+\])*)?\Z", max_length=253)]


class PodSetRule(Document, frozen=True):
    """Where a kind keeps pod sets. With `each`, the other paths start at each of its members."""

    template: KeyPath
    each: KeyPath | None = None  # a list or a mapping, with a pod set for each member
    name: Name = "worker"  # a mapping's key, in lower case, takes its place
    name_at: KeyPath | None = None
    or_template: KeyPath | None = None  # used if there is nothing at `template`
    count: KeyPath | None = None
    default_count: Count = 1
    at_most: KeyPath | None = None  # as a Job's completions bound its parallelism
    less: Count = 0  # pods in the count that belong to another pod set
    groups: KeyPath | None = None  # the pod set has this many groups, each of `count` pods
    default_groups: Count = 1
    min_groups: KeyPath | None = None
    max_groups: KeyPath | None = None
    unless: KeyPath | None = None  # if true, the pod set has no pods


class WorkloadKind(Document, frozen=True):
    api_version: Name  # the version that the edge asks for. A manifest may have another of the same group.
    kind: Name
    plural: Name
    pod_sets: tuple[PodSetRule, ...] = ()  # none: it makes an object of another kind, which has them
    first: tuple[Name, ...] = ()  # pod sets that take the lowest ranks, wherever they are written
    gangs: KeyPath | None = None  # a service has this many gangs, and never ends
    gang_labels: tuple[Name, ...] = ()  # one gang's pods agree on these. None: each pod is a gang.
    role_label: Name | None = None  # holds the pod set's name. None: `index_label` counts through the gang.
    group_label: Name | None = None  # holds the index of the pod's group in its pod set
    index_label: Name | None = None  # holds the pod's index in its group
    index_from_one_if: KeyPath | None = None
    suspend: KeyPath | None = None
    ends_with: Name | None = None  # the pod set whose success ends it. None, or if it has none such: all.

    @property
    def api_group(self) -> str:
        return api_group(self.api_version)


POD_GROUP_NAME = "kueue.x-k8s.io/pod-group-name"
POD_GROUP_SIZE = "kueue.x-k8s.io/pod-group-total-count"
POD_GROUP_INDEX = "kueue.x-k8s.io/pod-group-pod-index"

_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_JOBSET, _KUBEFLOW = "jobset.sigs.k8s.io/", "training.kubeflow.org/"
_LWS, _LWS_GROUP = "leaderworkerset.sigs.k8s.io/", "spec.leaderWorkerTemplate"


def _kubeflow(api_version: str, kind: str, specs: str, first: str, role_label: str) -> WorkloadKind:
    return WorkloadKind(
        api_version,
        kind,
        f"{kind.lower()}s",
        (PodSetRule("template", each=f"spec.{specs}", count="replicas"),),
        first=(first,),
        gang_labels=(f"{_KUBEFLOW}job-name",),
        role_label=_KUBEFLOW + role_label,
        index_label=f"{_KUBEFLOW}replica-index",
        index_from_one_if="spec.runLauncherAsWorker" if kind == "MPIJob" else None,
        suspend="spec.runPolicy.suspend",
        ends_with=first,
    )


def _ray(kind: str, cluster: str, ends_with: str | None) -> WorkloadKind:
    workers = PodSetRule(
        "template",
        each=f"{cluster}.workerGroupSpecs",
        name_at="groupName",
        count="numOfHosts",
        groups="replicas",
        default_groups=0,
        min_groups="minReplicas",
        max_groups="maxReplicas",
        unless="suspend",
    )
    return WorkloadKind(
        "ray.io/v1",
        kind,
        f"{kind.lower()}s",
        (PodSetRule(f"{cluster}.headGroupSpec.template", name="headgroup"), workers),
        gang_labels=("ray.io/cluster",),
        role_label="ray.io/group",
        group_label="ray.io/worker-group-replica-index",
        index_label="ray.io/replica-host-index",
        suspend="spec.suspend",
        ends_with=ends_with,
    )


KINDS = (
    WorkloadKind(
        "batch/v1",
        "Job",
        "jobs",
        (PodSetRule("spec.template", count="spec.parallelism", at_most="spec.completions"),),
        gang_labels=("batch.kubernetes.io/controller-uid",),
        index_label=_COMPLETION_INDEX,
        suspend="spec.suspend",
    ),
    WorkloadKind(
        "jobset.x-k8s.io/v1alpha2",
        "JobSet",
        "jobsets",
        (
            PodSetRule(
                "template.spec.template",
                each="spec.replicatedJobs",
                name_at="name",
                count="template.spec.parallelism",
                at_most="template.spec.completions",
                groups="replicas",
            ),
        ),
        gang_labels=(f"{_JOBSET}jobset-uid", f"{_JOBSET}restart-attempt"),
        role_label=f"{_JOBSET}replicatedjob-name",
        group_label=f"{_JOBSET}job-index",
        index_label=_COMPLETION_INDEX,
        suspend="spec.suspend",
    ),
    WorkloadKind("trainer.kubeflow.org/v1alpha1", "TrainJob", "trainjobs", suspend="spec.suspend"),
    _kubeflow("kubeflow.org/v1", "PyTorchJob", "pytorchReplicaSpecs", "master", "replica-type"),
    _kubeflow("kubeflow.org/v2beta1", "MPIJob", "mpiReplicaSpecs", "launcher", "job-role"),
    _ray("RayJob", "spec.rayClusterSpec", ends_with="headgroup"),
    _ray("RayCluster", "spec", ends_with=None),
    WorkloadKind(
        "leaderworkerset.x-k8s.io/v1",
        "LeaderWorkerSet",
        "leaderworkersets",
        (
            PodSetRule(
                f"{_LWS_GROUP}.leaderTemplate", name="leader", or_template=f"{_LWS_GROUP}.workerTemplate"
            ),
            PodSetRule(f"{_LWS_GROUP}.workerTemplate", count=f"{_LWS_GROUP}.size", less=1),
        ),
        gangs="spec.replicas",
        gang_labels=(f"{_LWS}name", f"{_LWS}group-index"),
        index_label=f"{_LWS}worker-index",
    ),
    WorkloadKind(
        "apps/v1", "Deployment", "deployments", (PodSetRule("spec.template"),), gangs="spec.replicas"
    ),
    WorkloadKind(
        "batch.volcano.sh/v1alpha1",
        "Job",
        "jobs",
        (PodSetRule("template", each="spec.tasks", name_at="name", count="replicas", default_count=0),),
        gang_labels=("volcano.sh/job-name",),
        role_label="volcano.sh/task-spec",
        index_label="volcano.sh/task-index",
    ),
    WorkloadKind(
        "v1",
        "Pod",
        "pods",
        (PodSetRule("", count=f"metadata.annotations[{POD_GROUP_SIZE}]"),),
        gang_labels=(POD_GROUP_NAME,),
        index_label=POD_GROUP_INDEX,
    ),
)


def api_group(api_version: str) -> str:
    return api_version.rpartition("/")[0]


def find_kind(api_version: str, kind: str, extra: Iterable[WorkloadKind] = ()) -> WorkloadKind | None:
    """Returns the row for a kind, in any version. An operator's `extra` rows come before the table's."""
    wanted = api_group(api_version), kind
    return next((row for row in (*extra, *KINDS) if (row.api_group, row.kind) == wanted), None)
