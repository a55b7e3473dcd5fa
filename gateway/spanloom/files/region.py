"""Loads a region file."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from spanloom.files.inventory import resolve_inventory
from spanloom.files.profiles import resolve_profiles
from spanloom.files.region_file import LinkEntry, RegionFile
from spanloom_schemas.errors import InputError, describe_unknown, errors_under, key_path
from spanloom_schemas.parsing.documents import resolve_document
from spanloom_schemas.spec.hardware import ClusterHardware, SpineLink
from spanloom_schemas.spec.region import DEFAULT_TENANT, AppliedLink, Region, RegionConfig, Tenant
from spanloom_schemas.spec.region_checks import check_config, check_spine, check_switched_hardware
from spanloom_schemas.spec.telemetry import resolve_paths

# The region that `spanloom up` starts when it is given none.
EXAMPLE_REGION = Path(__file__).with_name("example-region.yaml")


def load_region(path: Path) -> Region:
    return resolve_document(path, RegionFile, lambda file: resolve_region(file, path.parent))


def load_live_region(path: Path) -> Region:
    """Loads a region for a running gateway, with the spine in its config so that `apply` can change it."""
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
    """Checks a region file and builds its inventories. Its paths are relative to `folder`."""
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
    check_spine([link.between for link in file.spine], clusters)
    links = _links_by_cluster(file.spine, clusters)
    hardware = {}
    for index, cluster in enumerate(file.clusters):
        with errors_under(f"clusters[{index}]"):
            inventory = resolve_inventory(cluster, profiles, folder)
        telemetry = resolve_paths(cluster.telemetry, folder)
        hardware[cluster.name] = ClusterHardware(inventory, tuple(links[cluster.name]), telemetry)
    check_switched_hardware(config, (link.between for link in file.spine), hardware)
    if all(cluster.inventory.groups for cluster in hardware.values()):  # else an edge may discover any model
        _check_models(tenants, "tenants", {profile.model for profile in profiles.values()} - {""})
    return Region(config, hardware)


def leaf_paths(tenants: Iterable[Tenant], prefix: str = "") -> Iterator[str]:
    """Yields the paths of the leaf tenants, which are those that can have jobs."""
    for tenant in tenants:
        path = prefix + tenant.name
        yield from leaf_paths(tenant.children, f"{path}/") if tenant.children else [path]


def count_gpus(region: Region) -> int:
    return sum(
        len(group.names) * hardware.inventory.profiles[group.profile].wiring.gpus
        for hardware in region.hardware.values()
        for group in hardware.inventory.groups
    )


def _links_by_cluster(spine: Sequence[LinkEntry], clusters: Sequence[str]) -> dict[str, list[SpineLink]]:
    links: dict[str, list[SpineLink]] = {cluster: [] for cluster in clusters}
    for link in spine:
        one, other = link.between
        links[one].append(SpineLink(other, link.gbps, link.latency_us))
        links[other].append(SpineLink(one, link.gbps, link.latency_us))
    return links


def _check_models(tenants: Sequence[Tenant], key: str, models: Collection[str]) -> None:
    """Checks the GPU models in floors and ceilings, since a ceiling on a misspelt one limits nothing."""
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
