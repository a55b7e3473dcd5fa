"""What the edge writes on its pods, which is all that it remembers from one life to the next."""

import re

import msgspec
from msgspec import Struct

from spanloom_edge.backends.kubernetes.client.objects import Metadata, Pod
from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.spec.edge import EdgeConfig

PREFIX = "spanloom.io/"
GATE = f"{PREFIX}gang"
MANAGER_LABEL, MANAGER = "app.kubernetes.io/managed-by", "spanloom"
JOB_LABEL, WORKER_LABEL = f"{PREFIX}job", f"{PREFIX}worker"
SLICE_LABEL = f"{PREFIX}slice"
SERVICE_LABEL, REVISION_LABEL = f"{PREFIX}service", f"{PREFIX}revision"
SERVING_LABEL = f"{PREFIX}serving"  # `true` on a replica's worker 0, until it drains
EDGE = f"{PREFIX}edge"  # on a Service or a NetworkPolicy: the edge that keeps it
IDENTITY = f"{PREFIX}identity"
MASTER_ADDR, MASTER_PORT = f"{PREFIX}master-addr", f"{PREFIX}master-port"

_MAX_STEM = 40  # with the rest, a pod's name fits a host name


class PodSet(Struct, frozen=True, cache_hash=True):
    """One set of pods for a part. An edge that restarts while it holds makes a second set."""

    region: str
    cluster: str
    attempt: AttemptId
    position: Position  # of the log that asked for it
    namespace: str
    stem: str  # of its pods' names
    secret: str  # of its checkpoint URL
    lost_after_s: float | None = None

    def pod_name(self, worker: int) -> str:
        return f"{self.stem}-{worker}"


class Identity(Struct, frozen=True):
    hold: PodSet
    worker: int
    container: str  # the one that is the worker
    gpus: tuple[int, ...]


def stem(job_name: str, nonce: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", job_name.lower())[:_MAX_STEM].strip("-")
    return f"{words or 'job'}-{nonce}"


def identify(metadata: Metadata, config: EdgeConfig) -> Identity | None:
    """None for anyone else's object, such as a copy that `kubectl debug` made of a worker."""
    if IDENTITY not in metadata.annotations or metadata.namespace not in config.namespaces.values():
        return None
    try:
        identity = msgspec.json.decode(metadata.annotations[IDENTITY], type=Identity)
    except msgspec.DecodeError:
        return None
    hold = identity.hold
    claimed = hold.region, hold.cluster, hold.namespace, hold.pod_name(identity.worker)
    return identity if claimed == (config.region, config.cluster, metadata.namespace, metadata.name) else None


def is_gated(pod: Pod) -> bool:
    return any(gate.name == GATE for gate in pod.spec.scheduling_gates)


def namespace_of(tenant: str, namespaces: dict[str, str]) -> str | None:
    while tenant and tenant not in namespaces:
        tenant = tenant.rpartition("/")[0]
    return namespaces.get(tenant or "*")
