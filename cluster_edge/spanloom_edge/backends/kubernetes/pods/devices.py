"""Translates the GPUs and NICs that the gateway chose into device plugin resources or DRA requests."""

import json
from collections.abc import Sequence

from msgspec import Struct

from spanloom_edge.backends.kubernetes.client.objects import Claim, Json
from spanloom_edge.backends.kubernetes.discovery import Access, Claimable
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.hardware import Profile

# NVIDIA's runtime gives a container the GPUs that this names, booked or not. CUDA images say `all`.
VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"


class Node(Struct, frozen=True):
    """A node of the inventory, with what is needed to build pods for it."""

    name: str
    profile: Profile
    access: Access
    labels: dict[str, str]
    allocatable: dict[str, str]
    address: str | None = None
    gpu_uuids: tuple[str, ...] = ()
    closed: str | None = None


def is_advisory(node: Node, devices: Devices) -> bool:
    """Returns whether the node may ignore the choice of GPUs, as a device plugin is told only a count."""
    return node.access.gpu_claims is None and 0 < len(devices.gpus) < node.profile.wiring.gpus


def plugin_resources(node: Node, devices: Devices, needs_rdma: bool) -> dict[str, int]:
    access, gpus = node.access, len(devices.gpus)
    counts = {access.gpu_resource: gpus} if access.gpu_resource and not access.gpu_claims else {}
    if needs_rdma and gpus and not access.nic_claims:
        # Its share by GPUs, rounded down, so that the workers of a full node never ask for more than it has.
        counts |= {name: n * gpus // node.profile.wiring.gpus for name, n in access.rdma_resources.items()}
    return {name: count for name, count in counts.items() if count}


def has_rdma(node: Node, devices: Devices, needs_rdma: bool) -> bool:
    """Returns whether the edge asks for any RDMA device for the worker."""
    if node.access.nic_claims:
        return bool(claimed_nics(node, devices))
    return not node.access.rdma_resources.keys().isdisjoint(plugin_resources(node, devices, needs_rdma))


def claimed_nics(node: Node, devices: Devices) -> list[int]:
    """Returns the indices of the NICs to claim. A NIC that GPUs share goes with its first GPU."""
    is_whole = len(devices.gpus) == node.profile.wiring.gpus
    return [
        index
        for index, nic in enumerate(node.profile.wiring.nics)
        if nic.name in devices.nics and (is_whole or (nic.gpus and nic.gpus[0] in devices.gpus))
    ]


def claim_requests(node: Node, devices: Devices) -> list[Json]:
    """Returns the DRA requests for the worker's GPUs and NICs. Empty if no DRA driver offers them."""
    wanted = (
        ("gpus", node.access.gpu_claims, devices.gpus),
        ("nics", node.access.nic_claims, claimed_nics(node, devices)),
    )
    return [_request(name, source, indices) for name, source, indices in wanted if source and indices]


def gpus_among(node: Node, allocated: set[tuple[str, str, str]]) -> list[int]:
    source = node.access.gpu_claims
    if source is None:
        return []
    return [i for i, device in enumerate(source.devices) if (source.driver, *device) in allocated]


def observed_uuids(node: Node, devices: Devices, claim: Claim | None) -> tuple[str, ...]:
    """Returns the worker's GPU UUIDs where they are certain: from its claim, or if it has the whole node."""
    if not node.gpu_uuids or is_advisory(node, devices):
        return ()
    if node.access.gpu_claims:
        return tuple(node.gpu_uuids[gpu] for gpu in gpus_among(node, claim.devices if claim else set()))
    return node.gpu_uuids if devices.gpus else ()


def _request(name: str, source: Claimable, indices: Sequence[int]) -> Json:
    attributes, attribute = f"device.attributes[{json.dumps(source.domain)}]", json.dumps(source.attribute)
    values = json.dumps([source.values[index] for index in indices])
    # One device without the attribute would otherwise be an error that stops the whole allocation.
    expression = f"{attribute} in {attributes} && {attributes}[{attribute}] in {values}"
    selectors = [{"cel": {"expression": expression}}]
    return {
        "name": name,
        "exactly": {"deviceClassName": source.device_class, "count": len(indices), "selectors": selectors},
    }
