"""Checks a cluster's `network` against its levels and nodes."""

from math import prod

from spanloom_schemas.errors import InputError
from spanloom_schemas.hardware import Dragonfly, Inventory, Network, Torus
from spanloom_schemas.wording import check_distinct, check_known, inside, place_of, quote, unknown

_MAX_TORUS_AXES = 6
_MAX_TORUS_NODES = 2**16


def check_network(inventory: Inventory, *, from_dump: bool) -> None:
    network = inventory.network
    if network is None:
        return
    if not inventory.groups:
        raise InputError("needs the cluster's `nodes` or `fabric` beside it", place="network")
    with inside("network"):
        for level in network.oversubscription:
            _check_level(level, inventory, place_of("oversubscription", level))
        if network.rails is not None:
            _check_level(network.rails, inventory, "rails")
        if network.dragonfly:
            with inside("dragonfly"):
                _check_dragonfly(network, network.dragonfly, inventory)
        if network.torus:
            with inside("torus"):
                _check_torus(network, network.torus, inventory, from_dump)


def _check_level(level: str, inventory: Inventory, place: str) -> None:
    if level not in inventory.levels:
        cause = unknown("level", level, inventory.levels) if inventory.levels else "the cluster has no levels"
        raise InputError(cause, place=place)


def _check_dragonfly(network: Network, dragonfly: Dragonfly, inventory: Inventory) -> None:
    if not inventory.levels:
        raise InputError("its groups are the domains of the widest level, but the cluster has no levels")
    if (level := inventory.levels[0]) in network.oversubscription:
        raise InputError(f"its global links take the place of an oversubscription of {quote(level)}")
    groups = {group.path[0] for group in inventory.groups}
    for index, pair in enumerate(dragonfly.pairs):
        place = f"pairs[{index}].between"
        for end in pair.between:
            check_known(level, end, groups, place)
        if pair.between[0] == pair.between[1]:
            raise InputError(f"joins {quote(pair.between[0])} to itself", place=place)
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
        raise InputError(f"has {places:,} places, but the cluster lists {nodes:,} nodes", place="shape")
    if places > _MAX_TORUS_NODES:
        raise InputError(f"a torus has at most {_MAX_TORUS_NODES:,} nodes", place="shape")
