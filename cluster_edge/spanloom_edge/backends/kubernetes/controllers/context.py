"""The dependencies and limits that the controllers share."""

from msgspec import Struct

from spanloom_edge.backends.kubernetes.cache import ClusterCache
from spanloom_edge.backends.kubernetes.client.api import Api
from spanloom_edge.backends.kubernetes.writer import Writer
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_edge.runtime.backend import Emit
from spanloom_schemas.spec.edge import EdgeConfig

STOP_GRACE_S = 5


class Context(Struct, frozen=True):
    config: EdgeConfig
    api: Api  # for reads that the cache does not serve
    cache: ClusterCache
    writer: Writer
    core: Reconciler
    emit: Emit
