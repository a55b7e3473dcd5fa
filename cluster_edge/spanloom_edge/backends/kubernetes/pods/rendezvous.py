"""Chooses the address and the port at which a gang's workers meet."""

import zlib

import msgspec

from spanloom_edge.backends.kubernetes.pods.devices import (
    Node,
)
from spanloom_edge.backends.kubernetes.pods.inputs import BuildContext, devices_of
from spanloom_edge.core.environment import template_of
from spanloom_schemas.log.gang import Rendezvous
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE
from spanloom_schemas.spec.pod_template import (
    read_template,
)
from spanloom_schemas.wire.assignments import Part

_PORTS = 1024


def needs_rendezvous(part: Part) -> bool:
    return part.gang.program is not None and part.gang.workers > 1


def host_rendezvous(shared: BuildContext, first_node: Node) -> Rendezvous | None:
    """Returns worker 0's address if it is known before the pod starts, as it is on the host's network."""
    part = shared.part
    spec = read_template(template_of(part.gang.program, 0)).spec
    if part.gang.placed.workers[0] == 0 and spec.get("hostNetwork") and first_node.address:
        return Rendezvous(first_node.address, rendezvous_port(part, shared.config.rendezvous_port))
    return None


def rendezvous_port(part: Part, first_port: int) -> int:
    """Returns worker 0's port. It follows from the first GPU, so gangs on a host's network never clash."""
    if gpus := devices_of(part.gang, 0).gpus:
        return first_port + gpus[0]
    spread = zlib.crc32(msgspec.json.encode(part.attempt)) % (_PORTS - MAX_GPUS_PER_NODE)
    return first_port + MAX_GPUS_PER_NODE + spread
