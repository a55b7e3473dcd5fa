"""The labels and annotations that mark the edge's pods. They are the only state that outlasts a restart."""

import re

import msgspec
from msgspec import Struct, field

from spanloom_edge.backends.kubernetes.client.objects import Metadata, Pod
from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.spec.edge import EdgeConfig

PREFIX = "spanloom.io/"
GATE = f"{PREFIX}gang"
MANAGER_LABEL, MANAGER = "app.kubernetes.io/managed-by", "spanloom"
JOB_LABEL, WORKER_LABEL = f"{PREFIX}job", f"{PREFIX}worker"
POD_SET_LABEL = f"{PREFIX}pod-set"  # the prefix of the pod's name
SHARE_LABEL = f"{PREFIX}share"  # the requests that the edge chose and may lower, joined by dots
SLICE_LABEL = f"{PREFIX}slice"
SERVICE_LABEL, REVISION_LABEL = f"{PREFIX}service", f"{PREFIX}revision"
SERVING_LABEL = f"{PREFIX}serving"  # `true` on a replica's worker 0, until it drains
EDGE = f"{PREFIX}edge"  # on a Service, a NetworkPolicy or a PodDisruptionBudget: the edge that manages it
IDENTITY = f"{PREFIX}identity"
MASTER_ADDR, MASTER_PORT = f"{PREFIX}master-addr", f"{PREFIX}master-port"

_MAX_PREFIX = 40  # with the rest, a pod's name fits a host name


class PodSet(Struct, frozen=True, cache_hash=True):
    """One set of pods for a part. An edge that restarts during a hold creates a second set."""

    region: str
    cluster: str
    attempt: AttemptId
    position: Position  # of the log that assigned it
    namespace: str
    prefix: str = field(name="stem")  # of its pods' names
    secret: str  # of its checkpoint URL
    lost_after_s: float | None = None

    def pod_name(self, worker: int) -> str:
        return f"{self.prefix}-{worker}"


class Identity(Struct, frozen=True):
    pod_set: PodSet = field(name="hold")
    worker: int
    container: str  # the name of the worker's container
    gpus: tuple[int, ...]


def name_prefix(job_name: str, nonce: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", job_name.lower())[:_MAX_PREFIX].strip("-")
    return f"{words or 'job'}-{nonce}"


def identify(metadata: Metadata, config: EdgeConfig) -> Identity | None:
    """Returns the identity of one of this edge's objects. None for any other, such as a debugging copy."""
    if IDENTITY not in metadata.annotations or metadata.namespace not in config.namespaces.values():
        return None
    try:
        identity = msgspec.json.decode(metadata.annotations[IDENTITY], type=Identity)
    except msgspec.DecodeError:
        return None
    pod_set = identity.pod_set
    claimed = pod_set.region, pod_set.cluster, pod_set.namespace, pod_set.pod_name(identity.worker)
    return identity if claimed == (config.region, config.cluster, metadata.namespace, metadata.name) else None


def is_gated(pod: Pod) -> bool:
    return any(gate.name == GATE for gate in pod.spec.scheduling_gates)


def namespace_of(tenant: str, namespaces: dict[str, str]) -> str | None:
    while tenant and tenant not in namespaces:
        tenant = tenant.rpartition("/")[0]
    return namespaces.get(tenant or "*")
