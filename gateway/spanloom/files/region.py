"""Loads a region file."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from spanloom.files.inventory import resolve_inventory
from spanloom.files.profiles import resolve_profiles
from spanloom.files.region_file import LinkEntry, RegionFile
from spanloom_schemas.errors import (
    InputError,
    check_distinct,
    check_known,
    describe_unknown,
    errors_under,
    key_path,
    quote,
)
from spanloom_schemas.parsing.documents import resolve_document
from spanloom_schemas.spec.hardware import ClusterHardware, SpineLink
from spanloom_schemas.spec.region import DEFAULT_TENANT, AppliedLink, Region, RegionConfig, Tenant
from spanloom_schemas.spec.region_checks import check_config, check_switched_hardware
from spanloom_schemas.spec.telemetry import resolve_paths


def load_region(path: Path) -> Region:
    return resolve_document(path, RegionFile, lambda file: resolve_region(file, path.parent))


def load_live_region(path: Path) -> Region:
    """For a running gateway, whose links can then change without its edges."""
    region = load_region(path)
    links = tuple(
        AppliedLink((cluster, link.peer), link.gbps, link.latency_us)
        for cluster, hardware in sorted(region.hardware.items())
        for link in hardware.links
        if cluster < link.peer
    )
    if not links and not all(hardware.inventory.groups for hardware in region.hardware.values()):
        return region  # an edge that discovers its nodes has a file of its own, which may name the links
    return replace(region, config=replace(region.config, spine=links))


def resolve_region(file: RegionFile, folder: Path) -> Region:
    """The paths in the file are relative to `folder`."""
    clusters = tuple(cluster.name for cluster in file.clusters)
    tenants = file.tenants or (Tenant(DEFAULT_TENANT),)
    config = RegionConfig(
        file.region,
        clusters,
        tenants,
        file.storage,
        file.policy,
        switches=file.switches,
        partition_keys=file.partition_keys,
    )
    check_config(config)
    profiles = resolve_profiles(file.profiles, folder)
    links = _links_by_cluster(file.spine, clusters)
    hardware = {}
    for index, cluster in enumerate(file.clusters):
        with errors_under(f"clusters[{index}]"):
            inventory = resolve_inventory(cluster, profiles, folder)
        telemetry = resolve_paths(cluster.telemetry, folder)
        hardware[cluster.name] = ClusterHardware(inventory, tuple(links[cluster.name]), telemetry)
    check_switched_hardware(config, (link.between for link in file.spine), hardware)
    if all(each.inventory.groups for each in hardware.values()):  # or else an edge may discover any model
        _check_models(tenants, "tenants", {profile.model for profile in profiles.values()} - {""})
    return Region(config, hardware)


def leaf_paths(tenants: Iterable[Tenant], above: str = "") -> Iterator[str]:
    """Of the tenants that can have jobs."""
    for tenant in tenants:
        path = above + tenant.name
        yield from leaf_paths(tenant.children, f"{path}/") if tenant.children else [path]


def count_gpus(region: Region) -> int:
    inventories = [hardware.inventory for hardware in region.hardware.values()]
    return sum(len(g.names) * i.profiles[g.profile].wiring.gpus for i in inventories for g in i.groups)


def _links_by_cluster(spine: Sequence[LinkEntry], clusters: Sequence[str]) -> dict[str, list[SpineLink]]:
    links: dict[str, list[SpineLink]] = {cluster: [] for cluster in clusters}
    for index, link in enumerate(spine):
        one, other = link.between
        place = f"spine[{index}].between"
        for end in link.between:
            check_known("cluster", end, clusters, place)
        if one == other:
            raise InputError(f"joins {quote(one)} to itself", place=place)
        links[one].append(SpineLink(other, link.gbps, link.latency_us))
        links[other].append(SpineLink(one, link.gbps, link.latency_us))
    check_distinct("the link", (" to ".join(sorted(link.between)) for link in spine), "spine[{}].between")
    return links


def _check_models(tenants: Sequence[Tenant], key: str, models: Collection[str]) -> None:
    """A ceiling on a misspelt model would limit nothing."""
    for index, tenant in enumerate(tenants):
        with errors_under(f"{key}[{index}]"):
            for bound, amounts in (("floor", tenant.floor), ("ceiling", tenant.ceiling)):
                for resource in amounts:
                    model = resource.partition("/")[2]
                    if model and model not in models:
                        raise InputError(
                            describe_unknown("GPU model", model, models), place=key_path(bound, resource)
                        )
            _check_models(tenant.children, "children", models)


EXAMPLE_REGION = Path(__file__).with_name("example-region.yaml")
