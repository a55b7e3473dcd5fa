"""Derives a cluster's hardware inventory from its Nodes and ResourceSlices."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2s

import msgspec

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.discovery.node import NodeHardware, read_node
from spanloom_edge.backends.kubernetes.discovery.objects import Node, ResourceSlice
from spanloom_edge.backends.kubernetes.discovery.results import (
    Access,
    Claimable,
    Discovered,
    Note,
    NoteCollector,
)
from spanloom_edge.backends.kubernetes.discovery.slices import NodeDevices, devices_by_node
from spanloom_edge.backends.kubernetes.discovery.topology import (
    find_levels,
    find_network,
    find_nvlink_domain,
    find_path,
)
from spanloom_schemas.spec.edge import Discovery
from spanloom_schemas.spec.hardware import Inventory, NodeGroup, Profile

__all__ = ["CLOSED_BY_MODE", "Access", "Claimable", "Discovered", "Note", "discover"]

CLOSED_BY_MODE = {"observe": "its edge only observes", "paused": "its edge is paused"}


def discover(nodes: list[Json], slices: list[Json], config: Discovery) -> Discovered:
    selected = [
        node
        for node in sorted(msgspec.convert(nodes, list[Node]), key=lambda node: node.metadata.name)
        if config.node_selector.items() <= node.metadata.labels.items()
    ]
    devices = devices_by_node(msgspec.convert(slices, list[ResourceSlice]), config.device_classes)
    notes = NoteCollector()
    if not selected:
        notes.add("no_nodes")
    hardware_by_node = {
        node.metadata.name: read_node(node, devices.get(node.metadata.name, NodeDevices()), config, notes)
        for node in selected
    }
    return Discovered(
        _inventory(selected, hardware_by_node, config, notes),
        closed={name: hardware.closed for name, hardware in hardware_by_node.items() if hardware.closed},
        gpu_uuids={name: hardware.uuids for name, hardware in hardware_by_node.items() if hardware.uuids},
        access={name: hardware.access for name, hardware in hardware_by_node.items()},
        notes=notes.collected(),
    )


def _inventory(
    nodes: list[Node], hardware_by_node: Mapping[str, NodeHardware], config: Discovery, notes: NoteCollector
) -> Inventory:
    levels = find_levels(nodes, config, notes)
    profiles: dict[str, Profile] = {}
    alike: dict[tuple[tuple[str, ...], str, str], list[str]] = defaultdict(list)
    for node in nodes:
        profile = hardware_by_node[node.metadata.name].profile
        profiles[name := _name_of(profile)] = profile
        island = find_nvlink_domain(node.metadata.labels, profile.model)
        alike[find_path(node, levels, notes), island or "", name].append(node.metadata.name)
    groups = (
        NodeGroup(tuple(names), profile, path, island or None)
        for (path, island, profile), names in sorted(alike.items())
    )
    level_names = tuple(level.name for level in levels)
    network = find_network(level_names, config, notes)
    return Inventory(level_names, dict(sorted(profiles.items())), tuple(groups), network)


@lru_cache(maxsize=1024)
def _name_of(profile: Profile) -> str:
    """Names a profile by its content, so that the name does not depend on the other nodes."""
    kind = f"{profile.wiring.gpus}x{profile.model[:63]}" if profile.wiring.gpus else "cpu"
    return f"{kind}-{blake2s(msgspec.json.encode(profile), digest_size=6).hexdigest()}"
