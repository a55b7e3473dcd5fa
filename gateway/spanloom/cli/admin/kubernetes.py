"""`discover`, `probe`, `doctor` and `withdraw`: set up, check and remove an edge in a Kubernetes cluster."""

import contextlib
import logging
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click
from msgspec.structs import asdict

from spanloom.cli.options import json_option, kubeconfig_option, object_name
from spanloom.cli.output import echo, print_json, print_table
from spanloom.errors import CommandError
from spanloom.settings import NATS_URL_VARIABLE
from spanloom_schemas.api.region import ClosedNodes
from spanloom_schemas.errors import count, first_few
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
    gpu_access = {
        node: f"DRA {access.gpu_claims.driver}" if access.gpu_claims else access.gpu_resource
        for node, access in found.access.items()
    }
    echo(f"{count(len(gpu_access), 'node')}. Levels: {', '.join(found.inventory.levels) or 'none'}.", "")
    print_table(
        ("NODES", "AT", "NVLINK DOMAIN", "MODEL", "GPUS", "HBM GIB", "ISLANDS", "NICS", "THROUGH"),
        _node_group_rows(found.inventory, gpu_access),
    )
    for reason in sorted(set(found.closed.values())):
        nodes = [node for node, cause in found.closed.items() if cause == reason]
        echo("", ClosedNodes.of(reason, nodes).sentence())
    for note in found.notes:
        about = f"{first_few(note.nodes)}: " if note.nodes else ""
        echo("", f"{about}{note.message}", f"  To mend it, {note.remedy}.")
    if completed:
        assumption = "No status is saved. It is taken as ready, with one GPU if none are counted."
        echo("", f"{first_few(completed)}: {assumption}")


def _node_group_rows(
    inventory: Inventory, gpu_access: Mapping[str, str | None]
) -> Iterator[tuple[object, ...]]:
    for group in inventory.groups:
        profile = inventory.profiles[group.profile]
        wiring, through = (
            profile.wiring,
            ", ".join(sorted(set(filter(None, map(gpu_access.get, group.names))))),
        )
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

        from spanloom.daemon import log_to_stderr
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
    echo(f"{count(wiring.gpus, 'GPU')}{product}, {count(len(wiring.nics), 'NIC')}.")
    rows = (
        (
            gpu,
            address,
            next((index for index, island in enumerate(wiring.islands or ()) if gpu in island), None),
            wiring.numa and wiring.numa[gpu],
            ", ".join(nic.name for nic in wiring.nics if gpu in nic.gpus),
        )
        for gpu, address in enumerate(report.pci_addresses)
    )
    if wiring.gpus:
        print_table(("GPU", "PCI ADDRESS", "ISLAND", "NUMA", "NEAREST NICS"), rows)


@click.command()
@click.argument("edge_file", metavar="FILE", type=Path)
@kubeconfig_option
@click.option(
    "--service-account",
    type=object_name,
    metavar="NAME",
    help="Check the permissions of this account, in the Lease's namespace, instead of the caller's.",
)
@click.option("--nats-url", metavar="URL", envvar=NATS_URL_VARIABLE, help="The edge's.")
@json_option
def doctor(
    edge_file: Path, kubeconfig: Path | None, service_account: str | None, nats_url: str | None, as_json: bool
) -> None:
    """Check an edge's permissions, nodes, kubelets and link to NATS, and say what to mend."""
    import asyncio

    from spanloom_edge.backends.kubernetes.doctor import run_checks
    from spanloom_schemas.parsing.documents import load_document

    findings = asyncio.run(
        run_checks(load_document(edge_file, EdgeConfig), kubeconfig, service_account, nats_url)
    )
    if as_json:
        print_json({"findings": findings})
    else:
        for finding in findings:
            echo(f"{finding.verdict:<10}{finding.check:<13}{finding.message}")
            if finding.remedy:
                echo(f"{'':<23}To mend it, {finding.remedy}.")
    if failed := sum(finding.verdict == "failed" for finding in findings):
        raise CommandError(f"{count(failed, 'check')} failed")


@click.command()
@click.argument("edge_file", metavar="FILE", type=Path)
@kubeconfig_option
@click.option(
    "--deployment", type=object_name, metavar="NAME", help="Scale the edge's Deployment to zero first."
)
@json_option
def withdraw(edge_file: Path, kubeconfig: Path | None, deployment: str | None, as_json: bool) -> None:
    """Remove a stopped edge's gated pods, and leave its running ones. `helm uninstall` runs this."""
    import asyncio

    from spanloom_edge.backends.kubernetes import withdrawal
    from spanloom_edge.backends.kubernetes.client.api import ApiError
    from spanloom_schemas.parsing.documents import load_document

    config = load_document(edge_file, EdgeConfig)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        removed = asyncio.run(withdrawal.withdraw(config, kubeconfig, deployment))
    except ApiError as error:
        raise CommandError(str(error)) from None
    if as_json:
        print_json({"removed": removed})
    else:
        echo(f"Removed {count(removed, 'gated pod')}.")
