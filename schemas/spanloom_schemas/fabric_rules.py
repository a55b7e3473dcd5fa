"""What a region's switches and partition keys must satisfy, beyond their types."""

from collections.abc import Iterable, Mapping
from itertools import combinations

from spanloom_schemas.errors import InputError
from spanloom_schemas.fabric import Switch
from spanloom_schemas.hardware import ClusterHardware, Inventory
from spanloom_schemas.region import RegionConfig
from spanloom_schemas.wording import check_distinct, check_known, inside, place_of, quote, unknown

# Over all switches, so that any change of circuits fits in one record of the log.
_MAX_PORTS = 8192


def check_fabric(config: RegionConfig) -> None:
    """Raises InputError, whose place is the key's path in a region file."""
    if (keys := config.partition_keys) and keys.last < keys.first:
        raise InputError(f"is below `first`, which is {keys.first:#06x}", place="partition_keys.last")
    check_distinct("switch", (switch.name for switch in config.switches), "switches[{}].name")
    if sum(count for switch in config.switches for count in switch.ports.values()) > _MAX_PORTS:
        raise InputError(f"a region's switches have at most {_MAX_PORTS:,} ports", place="switches")
    for index, switch in enumerate(config.switches):
        with inside(f"switches[{index}]"):
            _check_clusters(switch, config)


def _check_clusters(switch: Switch, config: RegionConfig) -> None:
    if switch.cluster is None:
        for name in switch.ports:
            if name not in config.clusters:
                cause = f"{unknown('cluster', name, config.clusters)}. For dragonfly groups, give `cluster`"
                raise InputError(cause, place=place_of("ports", name))
    else:
        check_known("cluster", switch.cluster, config.clusters, "cluster")


def check_switched_hardware(
    config: RegionConfig, links: Iterable[tuple[str, str]], hardware: Mapping[str, ClusterHardware]
) -> None:
    """Two ends are joined in one way only: by one of the fixed `links`, or by one switch."""
    joined_by = {frozenset(between): "a link of `spine`" for between in links}
    for index, switch in enumerate(config.switches):
        with inside(f"switches[{index}]"):
            for one, other in combinations(switch.ports_by_end, 2):
                if way := joined_by.get(frozenset((one, other))):
                    raise InputError(
                        f"{quote(one)} and {quote(other)} are joined by {way} already", place="ports"
                    )
                joined_by[frozenset((one, other))] = f"switch {quote(switch.name)}"
            if (own := hardware.get(switch.cluster or "")) and own.inventory.groups:
                _check_groups(switch, own.inventory)


def _check_groups(switch: Switch, inventory: Inventory) -> None:
    if not inventory.levels:
        raise InputError(
            "its groups are the domains of its widest level, but it has no levels", place="cluster"
        )
    if inventory.network and (inventory.network.dragonfly or inventory.network.torus):
        raise InputError("its `network` already joins its groups by fixed links", place="cluster")
    level, homes = inventory.levels[0], dict[str, str]()
    for group in inventory.groups:
        if group.nvlink_domain and homes.setdefault(group.nvlink_domain, group.path[0]) != group.path[0]:
            cause = f"its NVLink domain {quote(group.nvlink_domain)} lies in more than one {level}"
            raise InputError(cause, place="cluster")
    groups = {group.path[0] for group in inventory.groups}
    for name in switch.ports:
        check_known(level, name, groups, place_of("ports", name))
