"""Finds each node's place in the network from its labels."""

from collections.abc import Mapping, Sequence

from spanloom_edge.backends.kubernetes.discovery.models import MODELS
from spanloom_edge.backends.kubernetes.discovery.objects import Node
from spanloom_edge.backends.kubernetes.discovery.results import NoteCollector
from spanloom_schemas.spec.edge import Discovery, Level, Preset
from spanloom_schemas.spec.hardware import Network

_TIERS = ("leaf", "spine", "core", *(f"tier-{tier}" for tier in range(3, 8)))

# Each preset's spellings, widest level first. Topograph has renamed its labels twice.
_PRESETS: dict[Preset, list[list[Level]]] = {
    "topograph": [
        [Level(name, f"fabric.topograph.run/tier-{tier}") for tier, name in enumerate(_TIERS)][::-1],
        [Level(name, f"network.topology.nvidia.com/{name}") for name in ("core", "spine", "leaf")],
        [Level(name, f"network.topology.nvidia.com/{name}") for name in ("datacenter", "spine", "block")],
    ],
    "gke": [[Level(name, f"cloud.google.com/gce-topology-{name}") for name in ("block", "subblock")]],
    "eks": [[Level(f"layer-{n}", f"topology.k8s.aws/network-node-layer-{n}") for n in (1, 2, 3, 4)]],
    "oci": [
        [
            Level(name, f"oci.oraclecloud.com/rdma.{name.replace('-', '_')}_id")
            for name in ("hpc-island", "network-block", "local-block")
        ]
    ],
}
_NO_VALUE = ("", "no-imds-data")  # OCI writes the second where it does not know
_ACCELERATOR_DOMAINS = ("accelerator.topograph.run/domain", "network.topology.nvidia.com/accelerator")


def find_levels(nodes: Sequence[Node], config: Discovery, notes: NoteCollector) -> tuple[Level, ...]:
    """Returns the configured levels, or else those of the preset whose labels the nodes carry most."""
    if isinstance(config.topology, tuple):
        return config.topology
    spellings = (
        spelling
        for name, preset in _PRESETS.items()
        if config.topology in ("auto", name)
        for spelling in preset
    )
    uses = [{level: sum(_has(node, level) for node in nodes) for level in spelling} for spelling in spellings]
    best = max(uses, key=lambda use: sum(use.values()), default={})
    levels = tuple(level for level, count in best.items() if count)
    if nodes and not levels and config.topology != "none":
        notes.add("topology_unknown")
    return levels


def level_of(label: str) -> str | None:
    """Returns the name of the level that a preset reads from this node label, if any."""
    levels = (level for spellings in _PRESETS.values() for spelling in spellings for level in spelling)
    return next((level.name for level in levels if level.label == label), None)


def find_network(levels: Sequence[str], config: Discovery, notes: NoteCollector) -> Network | None:
    """Returns the configured network, if the cluster's labels give all the levels that it names."""
    network = config.network
    if network is None:
        return None
    named = dict.fromkeys(filter(None, (*network.oversubscription, network.rails)))
    lacking = [f"the level {level}" for level in named if level not in levels]
    if network.dragonfly and not levels:
        lacking.append("a level for the dragonfly's groups")
    for detail in lacking:
        notes.add("network_ignored", detail=detail)
    return None if lacking else network


def find_path(node: Node, levels: Sequence[Level], notes: NoteCollector) -> tuple[str, ...]:
    """Returns the node's domain at each level. A missing label gives it a domain of its own."""
    name = node.metadata.name
    for level in levels:
        if not _has(node, level):
            notes.add("topology_label_missing", name, detail=level.label)
    # No label's value can begin with a tilde.
    return tuple(
        node.metadata.labels[level.label] if _has(node, level) else f"~{name[-252:]}" for level in levels
    )


def find_nvlink_domain(labels: Mapping[str, str], model: str) -> str | None:
    # A board that is in no NVLink fabric may still report a clique, in a cluster whose UUID is all zeros.
    if (clique := labels.get("nvidia.com/gpu.clique", "")).partition(".")[0].strip("0-"):
        return clique
    # On AWS, Topograph's domain is a capacity block, which is one island only on rack-scale systems.
    if model in MODELS and not MODELS[model].rack_scale:
        return None
    return next(filter(None, map(labels.get, _ACCELERATOR_DOMAINS)), None)


def _has(node: Node, level: Level) -> bool:
    return node.metadata.labels.get(level.label, "") not in _NO_VALUE
