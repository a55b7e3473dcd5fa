"""Builds a cluster's tree of network domains from switches that need not form a tree."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from spanloom_edge.probes.graph import connected, strongly_connected
from spanloom_schemas.errors import InputError, first_few

Link = tuple[str, str]  # a switch, and a switch below it
_Leaves = frozenset[str]

_MAX_LEVELS = 16


@dataclass(frozen=True)
class Fabric:
    levels: tuple[str, ...]  # widest first
    paths: dict[str, tuple[str, ...]]  # each host's domain at each level
    leaves: int  # the switches or blocks that hold hosts
    notes: tuple[str, ...]  # assumptions made where the dump was ambiguous


def build_fabric(
    hosts: Mapping[str, Collection[str]], links: Collection[Link], notes: Iterable[str], lowest: str = "rack"
) -> Fabric:
    """Builds the tree from each host's leaf switches. `links` must have no cycle: see `downward_links`."""
    leaves_of = {host: frozenset(leaves) for host, leaves in hosts.items()}
    leaves = frozenset().union(*leaves_of.values())
    rack_of = _racks(leaves_of.values())
    racks = list(dict.fromkeys(rack_of.values()))
    heights = _heights(leaves, links)
    tiers = [_rack_names(racks)]
    tiers += [_domains(racks, links, heights, level) for level in range(1, max(heights.values()) + 1)]
    roots = sorted(set(tiers[-1].values()))
    while tiers and len(set(tiers[-1].values())) == 1:
        tiers.pop()

    notes = list(notes)
    if multi := [host for host, uplinks in leaves_of.items() if len(uplinks) > 1]:
        notes.append(
            f"Hosts under several leaves share a {lowest} with those under the same ones: {first_few(multi)}."
        )
    if moved := [host for host, uplinks in leaves_of.items() if rack_of[uplinks] != uplinks]:
        notes.append(
            f"Hosts with a leaf more or fewer than their neighbours join their {lowest}: {first_few(moved)}."
        )
    if uneven := sorted({low for high, low in links if low in heights and heights[high] > heights[low] + 1}):
        notes.append(f"Switches that skip a level are their own domain at that level: {first_few(uneven)}.")
    if len(roots) > 1 and lowest == "rack":
        notes.append(
            f"No switch lies above all hosts; the separate roots count as one cluster: {first_few(roots)}."
        )

    names = [lowest, "block", *(f"tier{number}" for number in range(3, len(tiers) + 1))]
    paths = {rack: tuple(tier[rack] for tier in reversed(tiers)) for rack in racks}
    return Fabric(
        levels=tuple(reversed(names[: len(tiers)])),
        paths={host: paths[rack_of[uplinks]] for host, uplinks in leaves_of.items()},
        leaves=len(leaves),
        notes=tuple(notes),
    )


def downward_links(leaves: Iterable[str], links: Collection[Link]) -> list[Link]:
    """Returns the links with no cycles. Inside a cycle, only links that lead nearer to the hosts stay."""
    above = _switches_above(links)
    steps = dict.fromkeys(leaves, 0)
    reached = list(steps)
    for switch in reached:  # grows as it goes: a breadth-first search
        for upper in above[switch]:
            if upper not in steps:
                steps[upper] = steps[switch] + 1
                reached.append(upper)
    cycle = {switch: at for at, members in enumerate(strongly_connected(links)) for switch in members}
    return [
        (high, low)
        for high, low in links
        if cycle[high] != cycle[low] or steps.get(low, 0) < steps.get(high, 0)
    ]


def _switches_above(links: Iterable[Link]) -> defaultdict[str, list[str]]:
    above = defaultdict(list)
    for high, low in links:
        above[low].append(high)
    return above


def _racks(leaf_sets: Iterable[_Leaves]) -> dict[_Leaves, _Leaves]:
    """Maps each host's set of leaves to its rack, which is also a set of leaves.

    The commonest sets become racks first, so a host with a dead or an extra cable joins its neighbours and
    cannot merge two racks.
    """
    counts = Counter(leaf_sets)
    racks_at: dict[str, list[_Leaves]] = defaultdict(list)
    rack_of = {}
    for leaves in sorted(counts, key=lambda leaves: (-counts[leaves], len(leaves), sorted(leaves))):
        alike = (rack for leaf in sorted(leaves) for rack in racks_at[leaf] if rack < leaves or leaves < rack)
        rack_of[leaves] = next(alike, leaves)
        if rack_of[leaves] == leaves:
            for leaf in leaves:
                racks_at[leaf].append(leaves)
    return rack_of


def _heights(leaves: _Leaves, links: Iterable[Link]) -> dict[str, int]:
    """Returns the longest distance down to a leaf, as in Slurm, for each switch with hosts below it."""
    above = _switches_above(links)
    heights: dict[str, int] = {}
    switches = set(leaves)
    for height in range(_MAX_LEVELS):
        heights.update(dict.fromkeys(switches, height))
        switches = {upper for switch in switches for upper in above[switch]}
    if switches:
        raise InputError(
            f"there are more than {_MAX_LEVELS} levels of switches", place=f"switch {min(switches)}"
        )
    return heights


def _rack_names(racks: Iterable[_Leaves]) -> dict[_Leaves, str]:
    uses: Counter[str] = Counter()
    names = {}
    for rack in racks:
        name = _name(rack)
        uses[name] += 1
        names[rack] = name if uses[name] == 1 else f"{name}#{uses[name]}"
    return names


def _domains(
    racks: Collection[_Leaves], links: Iterable[Link], heights: Mapping[str, int], level: int
) -> dict[_Leaves, str]:
    """Maps each rack to its domain: the racks joined by switches up to `level`, named for the top ones."""
    joins = [(min(rack), leaf) for rack in racks for leaf in rack]
    joins += [(high, low) for high, low in links if low in heights and heights[high] <= level]
    names: dict[str, str] = {}
    for switches in connected(joins):
        top = max(heights[switch] for switch in switches)
        names |= dict.fromkeys(switches, _name([switch for switch in switches if heights[switch] == top]))
    return {rack: names[min(rack)] for rack in racks}


def _name(switches: Collection[str]) -> str:
    """Returns a name for a set of switches: `leaf1`, or `leaf1+3` for that switch and three more."""
    return min(switches) + (f"+{len(switches) - 1}" if len(switches) > 1 else "")
