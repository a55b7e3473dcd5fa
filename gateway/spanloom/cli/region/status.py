"""`status`, `tenants` and `apply`: show the region and its tenant tree, and change them to match a file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from msgspec.structs import asdict

from spanloom.cli.gpu_time import COST_HEADINGS, cost_cells, describe_costs, show_gpu_time
from spanloom.cli.options import json_option
from spanloom.cli.output import amounts, echo, print_json, print_table, state_counts
from spanloom.client import RefusalError, connect
from spanloom.errors import CommandError
from spanloom_schemas.api.gpu_time import GpuTimeReport
from spanloom_schemas.api.region import ChangeReport, ClusterView, FabricView, SwitchView, TenantView
from spanloom_schemas.errors import InputError, count
from spanloom_schemas.spec.region import as_region_change

_TREE_HEADINGS = ("TENANT", "WEIGHT", "FLOOR", "CEILING", "USED", "BORROWED", "DOMINANT", "SHARE", "WAITING")


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the clusters, the spine, the tenants and their goodput."""
    client = connect()
    region = client.region()
    tenants = client.tenants().tenants
    gpu_time = client.get("/v1/gpu-time", GpuTimeReport)
    if as_json:
        print_json(asdict(region) | {"tenants": tenants, "gpu_time": gpu_time})
        return
    echo(f"Region {region.region}. Jobs: {state_counts(region.jobs)}.", "")
    if region.trouble:
        echo(f"Not ready: {region.trouble.message}.", "")
    headings = ("CLUSTER", "STATE", "MODEL", "NODES", "GPUS", "FREE", "UNHEALTHY", "CLOSED", "WHOLE ISLANDS")
    print_table((*headings, "LARGEST JOB NOW"), _pool_rows(region.clusters))
    if closed := [f"In {each.name}, {nodes.sentence()}" for each in region.clusters for nodes in each.closed]:
        echo("", *closed)
    if region.spine:
        echo("")
        links = (
            (" - ".join(link.between), link.gbps, link.reserved_gbps, link.latency_us)
            for link in region.spine
        )
        print_table(("SPINE LINK", "GBPS", "RESERVED", "LATENCY US"), links)
    if region.fabric:
        _show_fabric(region.fabric)
    echo("")
    print_table(("TENANT", "WEIGHT", "GPUS", "SHARE", "FLOOR", "CEILING"), _tenant_rows(tenants))
    show_gpu_time(gpu_time)


def _pool_rows(clusters: Sequence[ClusterView]) -> Iterator[tuple[object, ...]]:
    for cluster in clusters:
        if not cluster.pools:
            yield cluster.name, cluster.state
        for pool in cluster.pools:
            yield (
                cluster.name,
                cluster.state,
                pool.model,
                pool.nodes,
                pool.gpus,
                pool.free_gpus,
                pool.unhealthy_gpus,
                pool.closed_gpus,
                f"{pool.whole_islands:,} of {pool.islands:,}" if pool.islands else None,
                ", ".join(f"{level} {gpus:,}" for level, gpus in pool.largest_job.items() if pool.gpus),
            )


def _tenant_rows(tenants: Sequence[TenantView]) -> Iterator[tuple[object, ...]]:
    for tenant in tenants:
        limits = amounts(tenant.floor), amounts(tenant.ceiling)
        yield tenant.path, tenant.weight, tenant.used.get("gpus", 0), f"{tenant.share:.1%}", *limits
        yield from _tenant_rows(tenant.children)


def _show_fabric(fabric: FabricView) -> None:
    if fabric.switches:
        echo("")
        rows = (row for switch in fabric.switches for row in _port_rows(switch))
        print_table(("SWITCH", "END", "PORTS", "FREE", "CIRCUITS TO"), rows)
    if fabric.partition_keys:
        echo("", f"Slices hold {count(fabric.partition_keys, 'partition key')}.")
    if fabric.confirmed < fabric.version:
        failure = f" It failed: {fabric.failure}." if fabric.failure else ""
        echo("", f"The fabric driver has confirmed version {fabric.confirmed} of {fabric.version}.{failure}")


def _port_rows(switch: SwitchView) -> Iterator[tuple[object, ...]]:
    for end, ports in switch.ports.items():
        peers = Counter(
            circuit.between[circuit.between[0] == end]
            for circuit in switch.circuits
            if end in circuit.between
        )
        circuits = ", ".join(f"{peer} x {number}" for peer, number in peers.items())
        yield switch.name, end, ports, switch.free_ports[end], circuits


@click.command()
@json_option
def tenants(as_json: bool) -> None:
    """Show the tenant tree, with floors, use and shares."""
    tree = connect().tenants()
    if as_json:
        print_json(tree)
        return
    print_table(_TREE_HEADINGS, _tenant_tree_rows(tree.tenants))
    _show_warnings(tree.warnings)


@click.command()
@click.argument("region_file", metavar="REGION", type=Path)
@click.option("--dry-run", is_flag=True, help="Say who would be evicted at what cost, and change nothing.")
@json_option
def apply(region_file: Path, dry_run: bool, as_json: bool) -> None:
    """Change the running region to match a file."""
    from spanloom.files.region import load_live_region

    change = as_region_change(load_live_region(region_file))
    try:
        report = connect().call("PUT", "/v1/region", ChangeReport, change, dry_run=str(dry_run).lower())
    except RefusalError as error:
        if error.code == "bad_input":
            raise InputError(str(error), source=str(region_file)) from error
        raise CommandError(f"{region_file}: {error}. Nothing has changed.") from error
    if as_json:
        print_json(report)
    else:
        _show_report(report, region_file, dry_run)


def _show_report(report: ChangeReport, region_file: Path, dry_run: bool) -> None:
    jobs = count(len(report.evicted), "job") if report.evicted else "no job"
    if not report.changed:
        echo(f"The region already matches {region_file}.")
    elif dry_run:
        echo(f"Applying {region_file} would evict {jobs}. Nothing has changed.")
    else:
        echo(f"Applied {region_file}, which evicts {jobs}.")
    if report.evicted:
        rows = ((job.id, job.name, job.tenant, *cost_cells(job.cost), job.message) for job in report.evicted)
        print_table(("ID", "NAME", "TENANT", *COST_HEADINGS, "WHY"), rows)
        echo(*describe_costs([job.cost for job in report.evicted]))
    _show_warnings(report.warnings)


def _show_warnings(warnings: Sequence[str]) -> None:
    echo(*(f"Warning: {warning}" for warning in warnings))


def _tenant_tree_rows(siblings: Sequence[TenantView]) -> Iterator[tuple[object, ...]]:
    for tenant in siblings:
        # A job uses many resources at once. These are the ones that bind the tenant.
        binding = {"gpus", tenant.dominant_resource, *tenant.floor, *tenant.ceiling}
        used = {resource: amount for resource, amount in tenant.used.items() if resource in binding}
        *ancestors, name = tenant.path.split("/")
        yield (
            "  " * len(ancestors) + name,
            tenant.weight,
            *map(amounts, (tenant.floor, tenant.ceiling, used, tenant.borrowed)),
            tenant.dominant_resource,
            f"{tenant.share:.1%}",
            tenant.waiting_jobs,
        )
        yield from _tenant_tree_rows(tenant.children)
