"""Works out a cluster's hardware from its Nodes and ResourceSlices. No I/O."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2s

import msgspec

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.discovery.found import Access, Claimable, Discovered, Note
from spanloom_edge.backends.kubernetes.discovery.machine import Machine, read_machine
from spanloom_edge.backends.kubernetes.discovery.notes import Notebook
from spanloom_edge.backends.kubernetes.discovery.objects import Node, ResourceSlice
from spanloom_edge.backends.kubernetes.discovery.slices import NodeDevices, devices_by_node
from spanloom_edge.backends.kubernetes.discovery.topology import (
    find_levels,
    find_network,
    find_nvlink_domain,
    find_path,
)
from spanloom_schemas.spec.edge import Discovery
from spanloom_schemas.spec.hardware import Inventory, NodeGroup, Profile

__all__ = ["Access", "Claimable", "Discovered", "Note", "discover"]


def discover(nodes: list[Json], slices: list[Json], config: Discovery) -> Discovered:
    selected = [
        node
        for node in sorted(msgspec.convert(nodes, list[Node]), key=lambda node: node.metadata.name)
        if config.node_selector.items() <= node.metadata.labels.items()
    ]
    devices, notebook = devices_by_node(msgspec.convert(slices, list[ResourceSlice])), Notebook()
    if not selected:
        notebook.add("no_nodes")
    machines = {
        node.metadata.name: read_machine(
            node, devices.get(node.metadata.name, NodeDevices()), config, notebook
        )
        for node in selected
    }
    return Discovered(
        _inventory(selected, machines, config, notebook),
        closed={name: machine.closed for name, machine in machines.items() if machine.closed},
        gpu_uuids={name: machine.uuids for name, machine in machines.items() if machine.uuids},
        access={name: machine.access for name, machine in machines.items()},
        notes=notebook.notes(),
    )


def _inventory(
    nodes: list[Node], machines: Mapping[str, Machine], config: Discovery, notebook: Notebook
) -> Inventory:
    levels = find_levels(nodes, config, notebook)
    profiles: dict[str, Profile] = {}
    alike: dict[tuple[tuple[str, ...], str, str], list[str]] = defaultdict(list)
    for node in nodes:
        profile = machines[node.metadata.name].profile
        profiles[name := _name_of(profile)] = profile
        island = find_nvlink_domain(node.metadata.labels, profile.model)
        alike[find_path(node, levels, notebook), island or "", name].append(node.metadata.name)
    groups = (
        NodeGroup(tuple(names), profile, path, island or None)
        for (path, island, profile), names in sorted(alike.items())
    )
    level_names = tuple(level.name for level in levels)
    network = find_network(level_names, config, notebook)
    return Inventory(level_names, dict(sorted(profiles.items())), tuple(groups), network)


@lru_cache(maxsize=1024)
def _name_of(profile: Profile) -> str:
    """Made from its content, so that no other node's coming or going renames it."""
    kind = f"{profile.wiring.gpus}x{profile.model[:63]}" if profile.wiring.gpus else "cpu"
    return f"{kind}-{blake2s(msgspec.json.encode(profile), digest_size=6).hexdigest()}"
