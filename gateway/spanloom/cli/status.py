"""`status`: the region at a glance."""

from collections import Counter
from collections.abc import Iterator, Sequence

import click
from msgspec.structs import asdict

from spanloom.cli.options import json_option
from spanloom.cli.output import amounts, count, print_json, print_table, say, tally
from spanloom.client import connect
from spanloom_schemas.api.region import ClusterView, FabricView, SwitchView, TenantView


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the clusters, the spine and the tenants."""
    client = connect()
    region = client.region()
    tenants = client.tenants().tenants
    if as_json:
        print_json(asdict(region) | {"tenants": tenants})
        return
    say(f"Region {region.region}. Jobs: {tally(region.jobs)}.", "")
    headings = ("CLUSTER", "STATE", "MODEL", "NODES", "GPUS", "FREE", "UNHEALTHY", "WHOLE ISLANDS")
    print_table((*headings, "LARGEST JOB NOW"), _pool_rows(region.clusters))
    if region.spine:
        say("")
        links = (
            (" - ".join(link.between), link.gbps, link.reserved_gbps, link.latency_us)
            for link in region.spine
        )
        print_table(("SPINE LINK", "GBPS", "RESERVED", "LATENCY US"), links)
    if region.fabric:
        _show_fabric(region.fabric)
    say("")
    print_table(("TENANT", "WEIGHT", "GPUS", "SHARE", "FLOOR", "CEILING"), _tenant_rows(tenants))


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
        say("")
        rows = (row for switch in fabric.switches for row in _port_rows(switch))
        print_table(("SWITCH", "END", "PORTS", "FREE", "CIRCUITS TO"), rows)
    if fabric.partition_keys:
        say("", f"Slices hold {count(fabric.partition_keys, 'partition key')}.")
    if fabric.confirmed < fabric.version:
        failure = f" It failed: {fabric.failure}." if fabric.failure else ""
        say("", f"The fabric driver has confirmed version {fabric.confirmed} of {fabric.version}.{failure}")


def _port_rows(switch: SwitchView) -> Iterator[tuple[object, ...]]:
    for end, ports in switch.ports.items():
        peers = Counter(
            each.between[each.between[0] == end] for each in switch.circuits if end in each.between
        )
        circuits = ", ".join(f"{peer} x {number}" for peer, number in peers.items())
        yield switch.name, end, ports, switch.free_ports[end], circuits
