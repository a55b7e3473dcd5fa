"""Checks a region's configuration beyond its types. Each check raises InputError with a key path."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations

from spanloom_schemas.errors import (
    InputError,
    check_distinct,
    check_known,
    describe_unknown,
    errors_under,
    key_path,
    quote,
)
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory
from spanloom_schemas.spec.region import RESOURCES, RegionChange, RegionConfig, Switch, Tenant
from spanloom_schemas.values import from_milli, to_milli

# Over all switches, so that any change of circuits fits in one record of the log.
_MAX_PORTS = 8192
_ONE_MODEL = "gpus/"


def check_config(config: RegionConfig) -> None:
    """Checks the clusters, storage, switches and tenants."""
    check_distinct("cluster", config.clusters, "clusters[{}].name")
    check_distinct("volume", (volume.name for volume in config.storage), "storage[{}].name")
    for index, volume in enumerate(config.storage):
        for cluster in volume.claims:
            check_known("cluster", cluster, config.clusters, key_path(f"storage[{index}].claims", cluster))
    _check_switches(config)
    if not config.tenants:
        raise InputError("a region needs at least one tenant", place="tenants")
    _check_siblings(config.tenants, "tenants", config.clusters, config.clusters)


def check_change(change: RegionChange) -> None:
    """Checks a region that was sent to the API, by the rules of a region file."""
    if not change.clusters:
        raise InputError("a region needs at least one cluster", place="clusters")
    check_config(change)
    links = [link.between for link in change.spine or ()]
    check_spine(links, change.clusters)
    check_switched_hardware(change, links, change.hardware)
    for cluster, hardware in change.hardware.items():
        check_known("cluster", cluster, change.clusters, "hardware")
        nodes = (name for group in hardware.inventory.groups for name in group.names)
        check_distinct("node", nodes, key_path("hardware", cluster) + ", node {}")


def check_spine(links: Sequence[tuple[str, str]], clusters: Collection[str]) -> None:
    """Checks that each link joins two of the clusters, and that no two links join the same pair."""
    for index, between in enumerate(links):
        check_link_ends("cluster", between, clusters, f"spine[{index}].between")
    check_distinct("the link", (" to ".join(sorted(between)) for between in links), "spine[{}].between")


def check_link_ends(kind: str, between: tuple[str, str], known: Collection[str], place: str) -> None:
    for end in between:
        check_known(kind, end, known, place)
    if between[0] == between[1]:
        raise InputError(f"joins {quote(between[0])} to itself", place=place)


def _check_siblings(
    tenants: Sequence[Tenant], key: str, clusters: Collection[str], allowed: Collection[str]
) -> Counter[str]:
    """Checks the tenants under one parent. Returns the sum of their floors, in thousandths."""
    check_distinct("tenant", (tenant.name for tenant in tenants), key + "[{}].name")
    guaranteed: Counter[str] = Counter()
    for index, tenant in enumerate(tenants):
        with errors_under(f"{key}[{index}]"):
            _check_tenant(tenant, clusters, allowed)
            permitted = allowed if tenant.clusters is None else tenant.clusters
            below = _check_siblings(tenant.children, "children", clusters, permitted)
            guaranteed.update(_check_floors(tenant, below))
    return guaranteed


def _check_tenant(tenant: Tenant, clusters: Collection[str], allowed: Collection[str]) -> None:
    if "/" in tenant.name:
        raise InputError("a tenant's name cannot hold '/'; nest tenants with `children`", place="name")
    if "spine_gbps" in tenant.floor:
        raise InputError("spine bandwidth can have a ceiling, but no floor", place="floor.spine_gbps")
    _check_resources(tenant.floor, RESOURCES, "floor")
    _check_resources(tenant.ceiling, (*RESOURCES, "spine_gbps"), "ceiling")
    for edge, usable in tenant.edges.items():
        for cluster in (edge, *usable):
            check_known("cluster", cluster, clusters, key_path("edges", edge))
    for index, cluster in enumerate(tenant.clusters or ()):
        check_known("cluster", cluster, clusters, f"clusters[{index}]")
        if cluster not in allowed:
            raise InputError(
                f"its parent may not run in {quote(cluster)}; "
                "add that to the parent's `clusters`, or remove it here",
                place=f"clusters[{index}]",
            )


def _check_resources(keys: Collection[str], resources: Sequence[str], place: str) -> None:
    for key in keys:
        if key not in resources and (key == _ONE_MODEL or not key.startswith(_ONE_MODEL)):
            cause = describe_unknown("resource", key, (*resources, f"{_ONE_MODEL}MODEL"))
            raise InputError(cause, place=key_path(place, key))


def _check_floors(tenant: Tenant, below: Counter[str]) -> dict[str, int]:
    """Checks a tenant's floor and ceiling. Returns its floor, or else the sum of its children's."""
    floor = {key: to_milli(amount) for key, amount in tenant.floor.items()}
    for key, amount in floor.items():
        if below[key] > amount:
            cause = (
                f"is {from_milli(amount)}, but its children's floors add up "
                f"to {from_milli(below[key])}; raise it, or lower theirs"
            )
            raise InputError(cause, place=key_path("floor", key))
    guaranteed = {**below, **floor}
    if "gpus" not in floor:
        by_model = sum(amount for key, amount in guaranteed.items() if key.startswith(_ONE_MODEL))
        guaranteed["gpus"] = max(below["gpus"], by_model)
    for key, ceiling in tenant.ceiling.items():
        if guaranteed.get(key, 0) > to_milli(ceiling):
            floors = "its floor is" if key in floor else "the floors under it add up to"
            cause = (
                f"is {ceiling}, but {floors} {from_milli(guaranteed[key])}; a ceiling cannot be below that"
            )
            raise InputError(cause, place=key_path("ceiling", key))
    return guaranteed


def _check_switches(config: RegionConfig) -> None:
    """Checks the switches and the range of partition keys."""
    if (keys := config.partition_keys) and keys.last < keys.first:
        raise InputError(f"is below `first`, which is {keys.first:#06x}", place="partition_keys.last")
    check_distinct("switch", (switch.name for switch in config.switches), "switches[{}].name")
    if sum(count for switch in config.switches for count in switch.ports.values()) > _MAX_PORTS:
        raise InputError(f"a region's switches have at most {_MAX_PORTS:,} ports", place="switches")
    for index, switch in enumerate(config.switches):
        if switch.cluster is not None:
            check_known("cluster", switch.cluster, config.clusters, f"switches[{index}].cluster")
        elif unknown := [name for name in switch.ports if name not in config.clusters]:
            cause = describe_unknown("cluster", unknown[0], config.clusters)
            place = key_path(f"switches[{index}].ports", unknown[0])
            raise InputError(f"{cause}. For dragonfly groups, give `cluster`", place=place)


def check_switched_hardware(
    config: RegionConfig, links: Iterable[tuple[str, str]], hardware: Mapping[str, ClusterHardware]
) -> None:
    """Checks the switches against the hardware, and that only one link or switch joins two ends."""
    joined_by = {frozenset(between): "a link of `spine`" for between in links}
    for index, switch in enumerate(config.switches):
        with errors_under(f"switches[{index}]"):
            for one, other in combinations(switch.ports_by_end, 2):
                if joiner := joined_by.get(frozenset((one, other))):
                    raise InputError(
                        f"{quote(one)} and {quote(other)} are joined by {joiner} already; "
                        "keep only one of the two",
                        place="ports",
                    )
                joined_by[frozenset((one, other))] = f"switch {quote(switch.name)}"
            if (cluster := hardware.get(switch.cluster or "")) and cluster.inventory.groups:
                _check_groups(switch, cluster.inventory)


def _check_groups(switch: Switch, inventory: Inventory) -> None:
    if not inventory.levels:
        raise InputError(
            "a switch joins the domains of its cluster's widest level, so give that cluster `levels`",
            place="cluster",
        )
    if inventory.network and (inventory.network.dragonfly or inventory.network.torus):
        raise InputError(
            "that cluster's `network` already joins its groups by fixed links; remove that, or this switch",
            place="cluster",
        )
    level, group_of = inventory.levels[0], dict[str, str]()
    for group in inventory.groups:
        if group.nvlink_domain and group_of.setdefault(group.nvlink_domain, group.path[0]) != group.path[0]:
            cause = (
                f"its NVLink domain {quote(group.nvlink_domain)} lies in more than one {level}, "
                "which a switch could part; keep each in one"
            )
            raise InputError(cause, place="cluster")
    groups = {group.path[0] for group in inventory.groups}
    for name in switch.ports:
        check_known(level, name, groups, key_path("ports", name))
