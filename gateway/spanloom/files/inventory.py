"""Builds a cluster's inventory from the nodes that it lists or its fabric dump, and checks its network."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from spanloom.files.region_file import ClusterEntry, NodesEntry
from spanloom_edge.probes.detect import parse_fabric
from spanloom_schemas.errors import (
    InputError,
    check_distinct,
    check_known,
    count,
    describe_unknown,
    errors_in_reference,
    errors_under,
    join_words,
    key_path,
    quote,
)
from spanloom_schemas.hostlist import expand
from spanloom_schemas.parsing.documents import read_text
from spanloom_schemas.spec.hardware import (
    IMPLIED_LEVELS,
    Dragonfly,
    Inventory,
    Machine,
    Network,
    NodeGroup,
    Profile,
    Torus,
)
from spanloom_schemas.spec.region_checks import check_link_ends

_MAX_TORUS_AXES = 6
_MAX_TORUS_NODES = 2**16
_MAX_NODES = 2**20


def resolve_inventory(cluster: ClusterEntry, profiles: Mapping[str, Profile], folder: Path) -> Inventory:
    """Returns the cluster's inventory. The path of its fabric dump is relative to `folder`."""
    check_distinct("level", cluster.levels, "levels[{}]")
    for index, level in enumerate(cluster.levels):
        if level in IMPLIED_LEVELS:
            cause = f"{quote(level)} is implied; list only the levels between cluster and node"
            raise InputError(cause, place=f"levels[{index}]")
    _check_profile(cluster.profile, profiles)
    if cluster.machine and not (cluster.nodes or cluster.fabric):
        raise InputError(
            "needs the cluster's `nodes` or `fabric`; for a Kubernetes cluster, "
            "set `discovery.machine` in its edge's file",
            place="machine",
        )
    if cluster.fabric is None:
        levels, groups = cluster.levels, _listed_groups(cluster, profiles)
    else:
        with errors_in_reference("fabric", path := folder / cluster.fabric):
            fabric = parse_fabric(read_text(path))
        levels = _fabric_levels(cluster, fabric.levels)
        groups = _fabric_groups(cluster, profiles, fabric.paths)
    variants = _variants(profiles) | dict(profiles)
    used = {group.profile: variants[group.profile] for group in groups}
    inventory = Inventory(levels, used, groups, cluster.network)
    _check_network(inventory, from_dump=cluster.fabric is not None)
    return inventory


def _variant_name(name: str, machine: Machine | None, profiles: Mapping[str, Profile]) -> str:
    """Returns the name of the profile, or of its variant for the other kind of machine."""
    if machine in (None, profiles[name].machine):
        return name
    variant = f"{name} ({machine})"
    if variant in profiles:
        raise InputError(
            f"needs the name {quote(variant)}, which a profile has taken; rename that profile",
            place="machine",
        )
    return variant


def _variants(profiles: Mapping[str, Profile]) -> dict[str, Profile]:
    return {
        f"{name} ({machine})": replace(profile, machine=machine)
        for name, profile in profiles.items()
        for machine in get_args(Machine)
    }


def _check_profile(name: str | None, profiles: Mapping[str, Profile]) -> None:
    if name is not None:
        check_known("profile", name, profiles, "profile")


def _entries(
    cluster: ClusterEntry, profiles: Mapping[str, Profile]
) -> Iterator[tuple[str, NodesEntry, NodeGroup]]:
    """Yields each `nodes` entry with its key path and its group, which has no domains yet."""
    listed_at: dict[str, str] = {}
    for index, entry in enumerate(cluster.nodes):
        place = f"nodes[{index}]"
        with errors_under(place):
            _check_profile(entry.profile, profiles)
            profile = entry.profile or cluster.profile
            if profile is None:
                raise InputError("the key 'profile' is missing, here and on the cluster")
            profile = _variant_name(profile, entry.machine or cluster.machine, profiles)
            with errors_under("names"):
                names = _expand_names(entry, place, listed_at)
        yield place, entry, NodeGroup(names, profile, nvlink_domain=entry.nvlink_domain)


def _expand_names(entry: NodesEntry, place: str, listed_at: dict[str, str]) -> tuple[str, ...]:
    """Returns the entry's node names, and records its key path in `listed_at` to detect repeats."""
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
        raise InputError("names no node; give a host list such as a[00-15]")
    return tuple(names)


def _listed_groups(cluster: ClusterEntry, profiles: Mapping[str, Profile]) -> tuple[NodeGroup, ...]:
    return tuple(
        NodeGroup(group.names, group.profile, _path(entry.at, cluster.levels, place), group.nvlink_domain)
        for place, entry, group in _entries(cluster, profiles)
    )


def _path(at: Mapping[str, str], levels: tuple[str, ...], place: str) -> tuple[str, ...]:
    for level in at:
        if level not in levels:
            cause = (
                describe_unknown("level", level, levels)
                if levels
                else "the cluster lists no `levels`; add them, widest first"
            )
            raise InputError(cause, place=key_path(f"{place}.at", level))
    if missing := [quote(level) for level in levels if level not in at]:
        raise InputError(f"needs a domain for {join_words(missing, 'and')}", place=f"{place}.at")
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
                    f"in {cluster.fabric}: {describe_unknown('host', name, paths)}", place=f"{place}.names"
                )
            listed[name] = group
    alike: dict[tuple[str, tuple[str, ...], str | None], list[str]] = defaultdict(list)
    for name, path in paths.items():
        if name in listed:
            alike[listed[name].profile, path, listed[name].nvlink_domain].append(name)
        elif cluster.profile is not None:
            alike[_variant_name(cluster.profile, cluster.machine, profiles), path, None].append(name)
    return tuple(NodeGroup(tuple(names), *shared) for shared, names in alike.items())


def _check_network(inventory: Inventory, *, from_dump: bool) -> None:
    network = inventory.network
    if network is None:
        return
    if not inventory.groups:
        raise InputError("needs the cluster's `nodes` or `fabric` beside it", place="network")
    with errors_under("network"):
        for level in network.oversubscription:
            _check_level(level, inventory, key_path("oversubscription", level))
        if network.rails is not None:
            _check_level(network.rails, inventory, "rails")
        if network.dragonfly:
            with errors_under("dragonfly"):
                _check_dragonfly(network, network.dragonfly, inventory)
        if network.torus:
            with errors_under("torus"):
                _check_torus(network, network.torus, inventory, from_dump)


def _check_level(level: str, inventory: Inventory, place: str) -> None:
    if level not in inventory.levels:
        cause = (
            describe_unknown("level", level, inventory.levels)
            if inventory.levels
            else "the cluster has no levels; add `levels`, widest first"
        )
        raise InputError(cause, place=place)


def _check_dragonfly(network: Network, dragonfly: Dragonfly, inventory: Inventory) -> None:
    if not inventory.levels:
        raise InputError(
            "its groups are the domains of the widest level, but the cluster has no levels; add `levels`"
        )
    if (level := inventory.levels[0]) in network.oversubscription:
        raise InputError(
            f"its global links take the place of an oversubscription of {quote(level)}; remove that"
        )
    groups = {group.path[0] for group in inventory.groups}
    for index, pair in enumerate(dragonfly.pairs):
        check_link_ends(level, pair.between, groups, f"pairs[{index}].between")
    check_distinct("the pair", (" to ".join(sorted(pair.between)) for pair in dragonfly.pairs), "pairs[{}]")


def _check_torus(network: Network, torus: Torus, inventory: Inventory, from_dump: bool) -> None:
    if network != Network(torus=torus):
        raise InputError("a torus has no switches, so it goes with no other key of `network`")
    if from_dump:
        raise InputError(
            "its nodes take their places in the order of `nodes`, so it cannot go with a `fabric`"
        )
    if len(torus.shape) > _MAX_TORUS_AXES:
        raise InputError(f"a torus has at most {_MAX_TORUS_AXES} axes", place="shape")
    places, nodes = prod(torus.shape), sum(len(group.names) for group in inventory.groups)
    if places != nodes:
        raise InputError(
            f"has {count(places, 'place')}, "
            f"but the cluster lists {count(nodes, 'node')}; the two must be equal",
            place="shape",
        )
    if places > _MAX_TORUS_NODES:
        raise InputError(f"a torus has at most {_MAX_TORUS_NODES:,} nodes", place="shape")
