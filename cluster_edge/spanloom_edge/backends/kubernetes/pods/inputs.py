"""What a part's pods are built from."""

from msgspec import Struct, field

from spanloom_edge.backends.kubernetes.client.objects import Namespace
from spanloom_edge.backends.kubernetes.pods.identity import PodSet
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.wire.assignments import Gang, Part


class BuildContext(Struct, frozen=True):
    """The inputs that all the pods of a part share."""

    part: Part
    pod_set: PodSet
    checkpoint_url: str
    config: EdgeConfig
    namespace: Namespace = field(default_factory=Namespace)
    nvlink_nodes: frozenset[str] = frozenset()  # those whose workers claim an IMEX channel


def devices_of(gang: Gang, row: int) -> Devices:
    return gang.devices[gang.placed.devices[row]]
