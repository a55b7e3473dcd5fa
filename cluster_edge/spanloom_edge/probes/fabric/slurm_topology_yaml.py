"""Parses Slurm's `topology.yaml` and `scontrol show topoconf`, which may describe several topologies."""

import re
from collections.abc import Iterator
from dataclasses import replace

from msgspec import Struct

from spanloom_edge.probes.fabric.slurm_topology import fabric_of
from spanloom_edge.probes.fabric.tree import Fabric
from spanloom_edge.probes.text import Line
from spanloom_schemas.errors import InputError, first_few
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.parsing.tree import read_yaml

SIGNATURE = re.compile(r"""^[ \t]*-[ \t]+\{?["']?(?:topology|cluster_default)["']?[ \t]*:""", re.MULTILINE)

_Names = str | tuple[str, ...] | None


class _Switch(Struct, frozen=True, forbid_unknown_fields=True):
    switch: str | int
    children: _Names = ""
    nodes: _Names = ""


class _Block(Struct, frozen=True, forbid_unknown_fields=True):
    block: str | int
    nodes: _Names = ""


class _Tree(Struct, frozen=True):
    switches: tuple[_Switch, ...] = ()


class _Blocks(Struct, frozen=True):
    blocks: tuple[_Block, ...] = ()


class _Topology(Struct, frozen=True):
    topology: str
    cluster_default: bool = False
    tree: _Tree = _Tree()
    block: _Blocks = _Blocks()


def parse(text: str) -> Fabric:
    """Returns the cluster's default topology, or else the first that has switches or blocks."""
    _, tree, lines = next(read_yaml(text))
    topologies = convert_tree(tree, tuple[_Topology, ...])
    usable = {index: each for index, each in enumerate(topologies) if each.tree.switches or each.block.blocks}
    if not usable:
        raise InputError("no topology has a `tree` of switches or a list of `block`s", place="line 1")
    chosen = next((index for index, each in usable.items() if each.cluster_default), min(usable))
    fabric = fabric_of(_statements(usable[chosen], f"[{chosen}]", lines))
    if others := [each.topology for index, each in enumerate(topologies) if index != chosen]:
        note = f"This is the topology {usable[chosen].topology}; the file also has {first_few(others)}."
        return replace(fabric, notes=(note, *fabric.notes))
    return fabric


def _statements(
    topology: _Topology, place: str, lines: dict[str, int]
) -> Iterator[tuple[Line, dict[str, str]]]:
    """Yields what the lines of a `topology.conf` would say."""
    for index, switch in enumerate(topology.tree.switches):
        line = Line(lines.get(f"{place}.tree.switches[{index}]", 1), "")
        yield (
            line,
            {
                "switchname": str(switch.switch),
                "switches": _list(switch.children),
                "nodes": _list(switch.nodes),
            },
        )
    for index, block in enumerate(topology.block.blocks):
        line = Line(lines.get(f"{place}.block.blocks[{index}]", 1), "")
        yield line, {"blockname": str(block.block), "nodes": _list(block.nodes)}


def _list(names: _Names) -> str:
    return names if isinstance(names, str) else ",".join(names or ())
