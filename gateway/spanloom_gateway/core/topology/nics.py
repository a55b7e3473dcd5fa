"""Which of a node's NICs its GPUs reach without crossing sockets."""

from functools import lru_cache

from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.node import NodeType
from spanloom_schemas.spec.hardware import Distance, Nic
from spanloom_schemas.values import to_milli


def nics_needed(kind: NodeType, rdma_mbps: int) -> int:
    return -(-rdma_mbps // max(1, to_milli(kind.profile.nic_gbps)))


def local_gpus(kind: NodeType, nic: Nic) -> int:
    """The GPUs on the NIC's socket. Without distances, that is the socket of its first nearest GPU."""
    if nic.distances is not None:
        return mask_of(gpu for gpu, distance in enumerate(nic.distances) if distance < Distance.SOCKETS)
    if not nic.gpus:
        return kind.all_gpus if len(kind.sockets) == 1 else 0
    return next(socket for socket in kind.sockets if socket >> nic.gpus[0] & 1)


@lru_cache(maxsize=4096)
def gpus_with_local_nics(kind: NodeType, gpus_per_worker: int, rdma_mbps: int) -> int:
    """The GPUs of which any worker finds all the NICs that it needs on its own sockets."""
    reach = [local_gpus(kind, nic) for nic in kind.profile.wiring.nics]
    needed = max(1, nics_needed(kind, rdma_mbps))
    least_sockets = -(-gpus_per_worker // max((own.bit_count() for own in reach if own), default=1))
    return mask_of(
        gpu for gpu in range(kind.gpus) if least_sockets * sum(own >> gpu & 1 for own in reach) >= needed
    )
