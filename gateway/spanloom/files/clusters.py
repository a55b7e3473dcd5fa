"""A cluster's inventory, from the racks that it lists or the fabric dump that it names."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from spanloom.files.layout import ClusterEntry, NodesEntry
from spanloom.files.networks import check_network
from spanloom.files.references import read_dump
from spanloom_edge.probes.detect import parse_fabric
from spanloom_schemas.errors import InputError
from spanloom_schemas.hardware import IMPLIED_LEVELS, Inventory, Machine, NodeGroup, Profile
from spanloom_schemas.hostlist import expand
from spanloom_schemas.wording import check_distinct, inside, listing, place_of, quote, unknown

_MAX_NODES = 2**20


def resolve_inventory(cluster: ClusterEntry, profiles: Mapping[str, Profile], folder: Path) -> Inventory:
    check_distinct("level", cluster.levels, "levels[{}]")
    for index, level in enumerate(cluster.levels):
        if level in IMPLIED_LEVELS:
            cause = f"{quote(level)} is implied; list only the levels between cluster and node"
            raise InputError(cause, place=f"levels[{index}]")
    _check_profile(cluster.profile, profiles)
    if cluster.machine and not (cluster.nodes or cluster.fabric):
        raise InputError(
            "needs the cluster's `nodes` or `fabric`; an edge discovers its own", place="machine"
        )
    if cluster.fabric is None:
        levels, groups = cluster.levels, _listed_groups(cluster, profiles)
    else:
        fabric = read_dump("fabric", folder / cluster.fabric, parse_fabric)
        levels = _fabric_levels(cluster, fabric.levels)
        groups = _fabric_groups(cluster, profiles, fabric.paths)
    variants = _variants(profiles) | dict(profiles)
    used = {group.profile: variants[group.profile] for group in groups}
    inventory = Inventory(levels, used, groups, cluster.network)
    check_network(inventory, from_dump=cluster.fabric is not None)
    return inventory


def _on_machine(name: str, machine: Machine | None, profiles: Mapping[str, Profile]) -> str:
    """The name of the profile, or of its variant for the other kind of machine."""
    if machine in (None, profiles[name].machine):
        return name
    variant = f"{name} ({machine})"
    if variant in profiles:
        raise InputError(f"needs the name {quote(variant)}, which a profile has taken", place="machine")
    return variant


def _variants(profiles: Mapping[str, Profile]) -> dict[str, Profile]:
    return {
        f"{name} ({machine})": replace(profile, machine=machine)
        for name, profile in profiles.items()
        for machine in get_args(Machine)
    }


def _check_profile(name: str | None, profiles: Mapping[str, Profile]) -> None:
    if name is not None and name not in profiles:
        raise InputError(unknown("profile", name, profiles), place="profile")


def _entries(
    cluster: ClusterEntry, profiles: Mapping[str, Profile]
) -> Iterator[tuple[str, NodesEntry, NodeGroup]]:
    """Each `nodes` entry with its place and its group, which has no path yet."""
    listed_at: dict[str, str] = {}
    for index, entry in enumerate(cluster.nodes):
        place = f"nodes[{index}]"
        with inside(place):
            _check_profile(entry.profile, profiles)
            profile = entry.profile or cluster.profile
            if profile is None:
                raise InputError("the key 'profile' is missing, here and on the cluster")
            profile = _on_machine(profile, entry.machine or cluster.machine, profiles)
            with inside("names"):
                names = _claim_names(entry, place, listed_at)
        yield place, entry, NodeGroup(names, profile, nvlink_domain=entry.nvlink_domain)


def _claim_names(entry: NodesEntry, place: str, listed_at: dict[str, str]) -> tuple[str, ...]:
    """Expands the entry's host lists, and notes in `listed_at` that their nodes are its own."""
    is_host_list = isinstance(entry.names, str)
    names = []
    for written in [entry.names] if isinstance(entry.names, str) else entry.names:
        for name in expand(written) if is_host_list or "[" in written else (written,):
            if name in listed_at:
                raise InputError(f"node {quote(name)} is already at {listed_at[name]}")
            listed_at[name] = place
            names.append(name)
        if len(listed_at) > _MAX_NODES:
            raise InputError(f"a cluster has at most {_MAX_NODES:,} nodes")
    if not names:
        raise InputError("names no node")
    return tuple(names)


def _listed_groups(cluster: ClusterEntry, profiles: Mapping[str, Profile]) -> tuple[NodeGroup, ...]:
    return tuple(
        NodeGroup(group.names, group.profile, _path(entry.at, cluster.levels, place), group.nvlink_domain)
        for place, entry, group in _entries(cluster, profiles)
    )


def _path(at: Mapping[str, str], levels: tuple[str, ...], place: str) -> tuple[str, ...]:
    for level in at:
        if level not in levels:
            cause = unknown("level", level, levels) if levels else "the cluster lists no `levels`"
            raise InputError(cause, place=place_of(f"{place}.at", level))
    if missing := [quote(level) for level in levels if level not in at]:
        raise InputError(f"needs a domain for {listing(missing, 'and')}", place=f"{place}.at")
    return tuple(at[level] for level in levels)


def _fabric_levels(cluster: ClusterEntry, found: tuple[str, ...]) -> tuple[str, ...]:
    if cluster.levels and len(cluster.levels) != len(found):
        cause = f"needs one name for each level of {cluster.fabric}, which has {', '.join(found) or 'none'}"
        raise InputError(cause, place="levels")
    return cluster.levels or found


def _fabric_groups(
    cluster: ClusterEntry, profiles: Mapping[str, Profile], paths: Mapping[str, tuple[str, ...]]
) -> tuple[NodeGroup, ...]:
    if cluster.profile is None and not cluster.nodes:
        raise InputError("needs a `profile` beside it, to say what its hosts are", place="fabric")
    listed: dict[str, NodeGroup] = {}
    for place, entry, group in _entries(cluster, profiles):
        if entry.at:
            raise InputError("cannot be given with a `fabric`, which places every host", place=f"{place}.at")
        for name in group.names:
            if name not in paths:
                raise InputError(
                    f"in {cluster.fabric}: {unknown('host', name, paths)}", place=f"{place}.names"
                )
            listed[name] = group
    alike: dict[tuple[str, tuple[str, ...], str | None], list[str]] = defaultdict(list)
    for name, path in paths.items():
        if name in listed:
            alike[listed[name].profile, path, listed[name].nvlink_domain].append(name)
        elif cluster.profile is not None:
            alike[_on_machine(cluster.profile, cluster.machine, profiles), path, None].append(name)
    return tuple(NodeGroup(tuple(names), *shared) for shared, names in alike.items())
