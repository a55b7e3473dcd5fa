"""Builds the ComputeDomain with which NVIDIA's DRA driver lets a part's workers use NVLink between nodes."""

from collections import Counter
from collections.abc import Mapping

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.pods.devices import Node
from spanloom_edge.backends.kubernetes.pods.identity import MANAGER, MANAGER_LABEL, PodSet
from spanloom_edge.core.environment import template_of
from spanloom_schemas.spec.pod_template import read_template
from spanloom_schemas.wire.assignments import Gang

API_VERSION = "resource.nvidia.com/v1beta1"


def joined_nodes(gang: Gang, nodes: Mapping[str, Node]) -> frozenset[str]:
    """Returns the part's nodes that get a channel: those that share their clique with another such node.

    A node has one channel, so its worker must have the whole node, and no claim that may be for it.
    """
    placed = gang.placed
    cliques = {
        name: clique
        for worker, name, at in zip(placed.workers, placed.nodes, placed.devices, strict=True)
        if (clique := nodes[name].access.nvlink_clique)
        and len(gang.devices[at].gpus) == nodes[name].profile.wiring.gpus
        and not read_template(template_of(gang.program, worker)).shape.resource_claims
    }
    sizes = Counter(cliques.values())
    return frozenset(name for name, clique in cliques.items() if sizes[clique] > 1 and gang.program)


def compute_domain(pod_set: PodSet, nodes: int) -> Json | None:
    """The driver makes the template, named as the domain is, from which each pod claims its channel."""
    if not nodes:
        return None
    return {
        "apiVersion": API_VERSION,
        "kind": "ComputeDomain",
        "metadata": {"name": pod_set.prefix, "labels": {MANAGER_LABEL: MANAGER}},
        "spec": {"numNodes": nodes, "channel": {"resourceClaimTemplate": {"name": pod_set.prefix}}},
    }


def channel_claim(pod_set: PodSet) -> Json:
    return {"name": "spanloom-channel", "resourceClaimTemplateName": pod_set.prefix}
