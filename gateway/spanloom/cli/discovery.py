"""`discover` and `probe`: what an edge makes of a cluster's nodes, and what a node says of itself."""

import contextlib
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click
from msgspec.structs import asdict

from spanloom.cli.options import json_option, kubeconfig_option, object_name
from spanloom.cli.output import count, print_json, print_table, say
from spanloom.errors import CommandError
from spanloom_schemas.errors import first_few
from spanloom_schemas.spec.edge import Discovery, EdgeConfig
from spanloom_schemas.spec.hardware import Inventory, Wiring


@click.command()
@click.argument("files", metavar="FILE...", type=Path, nargs=-1, required=True)
@click.option("--edge", "edge_file", metavar="FILE", type=Path, help="Use this edge's `discovery` settings.")
@json_option
def discover(files: Sequence[Path], edge_file: Path | None, as_json: bool) -> None:
    """Show what an edge would make of saved nodes.

    A FILE is the output of `kubectl get nodes,resourceslices -o json` (or yaml) or of `kubectl describe
    nodes`, or one node's labels.
    """
    from spanloom_edge.backends.kubernetes import discovery
    from spanloom_edge.backends.kubernetes.discovery.dumps import read_dumps
    from spanloom_schemas.parsing.documents import load_document

    config = load_document(edge_file, EdgeConfig).discovery if edge_file else Discovery()
    saved = read_dumps(files)
    found = discovery.discover(list(saved.nodes.values()), saved.slices, config)
    completed = sorted(saved.completed & found.access.keys())
    if as_json:
        print_json(asdict(found) | {"status_assumed": completed})
        return
    ways = {
        node: f"DRA {access.gpu_claims.driver}" if access.gpu_claims else access.gpu_resource
        for node, access in found.access.items()
    }
    say(f"{count(len(ways), 'node')}. Levels: {', '.join(found.inventory.levels) or 'none'}.", "")
    print_table(
        ("NODES", "AT", "NVLINK DOMAIN", "MODEL", "GPUS", "HBM GIB", "ISLANDS", "NICS", "THROUGH"),
        _rows(found.inventory, ways),
    )
    for why in sorted(set(found.closed.values())):
        say(
            "",
            f"{first_few([node for node, its in found.closed.items() if its == why])}: Takes no new work: {why}.",
        )
    for note in found.notes:
        about = f"{first_few(note.nodes)}: " if note.nodes else ""
        say("", f"{about}{note.message}", f"  To mend it, {note.remedy}.")
    if completed:
        say(
            "",
            f"{first_few(completed)}: No status is saved. It is taken as ready, with one GPU if none are counted.",
        )


def _rows(inventory: Inventory, ways: Mapping[str, str | None]) -> Iterator[tuple[object, ...]]:
    for group in inventory.groups:
        profile = inventory.profiles[group.profile]
        wiring, through = profile.wiring, ", ".join(sorted(set(filter(None, map(ways.get, group.names)))))
        place = first_few(group.names, 2), "/".join(group.path), group.nvlink_domain
        yield *place, profile.model, wiring.gpus, profile.hbm_gib, _islands(wiring), len(wiring.nics), through


def _islands(wiring: Wiring) -> str:
    if wiring.gpus < 2:
        return ""
    return "unknown" if wiring.islands is None else "+".join(str(len(i)) for i in wiring.islands) or "none"


@click.command()
@click.option("--sysfs", type=click.Path(exists=True, file_okay=False, path_type=Path), default="/sys")
@click.option("--publish", "node", type=object_name, metavar="NODE", help="Keep the report on this Node.")
@kubeconfig_option
@json_option
def probe(sysfs: Path, node: str | None, kubeconfig: Path | None, as_json: bool) -> None:
    """Report this machine's GPUs, NICs and wiring.

    With --publish it runs until it is stopped, as the edge's DaemonSet does.
    """
    from spanloom_edge.node_probe.report import ProbeError, collect_report

    if node is not None:
        import asyncio

        from spanloom.logs import log_to_stderr
        from spanloom_edge.node_probe.publish import publish_forever

        log_to_stderr(as_json=as_json)
        # As a container's first process it would otherwise ignore SIGTERM.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(publish_forever(node, sysfs, kubeconfig))
        return
    try:
        report = collect_report(sysfs)
    except ProbeError as error:
        raise CommandError(str(error)) from None
    if as_json:
        print_json(report)
        return
    wiring, product = report.wiring, report.product and f" ({report.product})"
    say(f"{count(wiring.gpus, 'GPU')}{product}, {count(len(wiring.nics), 'NIC')}.")
    rows = (
        (
            gpu,
            address,
            next((at for at, island in enumerate(wiring.islands or ()) if gpu in island), None),
            wiring.numa and wiring.numa[gpu],
            ", ".join(nic.name for nic in wiring.nics if gpu in nic.gpus),
        )
        for gpu, address in enumerate(report.pci_addresses)
    )
    if wiring.gpus:
        print_table(("GPU", "PCI ADDRESS", "ISLAND", "NUMA", "NEAREST NICS"), rows)
