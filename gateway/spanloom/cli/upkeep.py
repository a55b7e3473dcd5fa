"""`doctor` and `withdraw`: the commands that act in a Kubernetes cluster on an edge's behalf."""

import logging
from pathlib import Path

import click

from spanloom.cli.options import json_option, kubeconfig_option, object_name
from spanloom.cli.output import count, print_json, say
from spanloom.errors import CommandError
from spanloom.settings import NATS_URL_VARIABLE
from spanloom_schemas.spec.edge import EdgeConfig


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
            say(f"{finding.verdict:<10}{finding.check:<13}{finding.message}")
            if finding.remedy:
                say(f"{'':<23}To mend it, {finding.remedy}.")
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
        say(f"Removed {count(removed, 'gated pod')}.")
