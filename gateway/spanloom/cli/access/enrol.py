"""`enrol`: issues a cluster's NATS credentials, and writes the configuration that lets its edge in."""

import json
import secrets
import urllib.parse
from collections.abc import Mapping
from pathlib import Path

import click

from spanloom.cli.options import json_option
from spanloom.cli.output import echo, print_json, print_table
from spanloom.private_files import write_private
from spanloom_schemas.errors import InputError, describe_unknown
from spanloom_schemas.spec.access import is_loopback
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.wire.subjects import Subjects, monitor_subject

_PASSWORD_BYTES = 32
_GATEWAY_ACCOUNT = "gateway"
_Entries = list[dict[str, object]]


def _server(text: str) -> str:
    parts = urllib.parse.urlsplit(text)
    if parts.scheme not in ("nats", "tls") or not parts.hostname or not parts.port or "@" in text:
        raise ValueError("expected an address with no credential, such as tls://nats.example.org:4222")
    return f"{parts.scheme}://{parts.netloc}"


@click.command()
@click.argument("region_file", metavar="REGION", type=Path)
@click.argument("cluster")
@click.option("--server", type=_server, metavar="URL", required=True, help="Where its edge reaches NATS.")
@click.option(
    "--out", type=Path, metavar="DIR", required=True, help="The same for all of a region's clusters."
)
@click.option("--rotate", is_flag=True, help="Replace the password that the cluster has.")
@click.option("--allow-plaintext", is_flag=True, help="Accept nats:// beyond this machine.")
@json_option
def enrol(
    region_file: Path,
    cluster: str,
    server: str,
    out: Path,
    rotate: bool,
    allow_plaintext: bool,
    as_json: bool,
) -> None:
    """Issue a cluster's NATS credentials, and the files that put them to use.

    It changes nothing that runs. Run again, it keeps every password.
    """
    from spanloom.files.region import load_region

    config = load_region(region_file).config
    if cluster not in config.clusters:
        cause = f"{describe_unknown('cluster', cluster, config.clusters)}. Add it to `clusters` first"
        raise InputError(cause, source=str(region_file))
    if not (server.startswith("tls:") or is_loopback(server) or allow_plaintext):
        raise click.UsageError("the password would cross the network in the clear: use tls://")
    files = _issue(config, cluster, server, out, rotate=rotate)
    if as_json:
        print_json({"files": [str(path) for path in files]})
    else:
        echo(f"Cluster {cluster} of region {config.name} is enrolled. Keep these files private.", "")
        print_table(("FILE", "IS FOR"), files.items())


def _issue(config: RegionConfig, cluster: str, server: str, out: Path, *, rotate: bool) -> dict[Path, str]:
    """Writes the files, and returns the purpose of each. The saved URLs are the only record of passwords."""
    folder, gateway_url, account = out / "clusters" / cluster, out / "gateway.url", _edge_account(cluster)
    known = {name: _password_in(out / "clusters" / name / "url") for name in config.clusters}
    gateway_password = _password_in(gateway_url)
    password = (None if rotate else known[cluster]) or secrets.token_hex(_PASSWORD_BYTES)
    if gateway_password is None:
        gateway_password = secrets.token_hex(_PASSWORD_BYTES)
        _write(gateway_url, server.replace("://", f"://{_GATEWAY_ACCOUNT}:{gateway_password}@"))
    passwords = {name: secret for name, secret in (known | {cluster: password}).items() if secret}
    files = {
        folder / "url": (
            server.replace("://", f"://{account}:{password}@"),
            "the edge: SPANLOOM_NATS_URL, or its chart's Secret",
        ),
        folder / "edge-values.json": (
            json.dumps({"region": config.name, "cluster": cluster}),
            "the edge's chart",
        ),
        folder / "gateway-values.json": (
            json.dumps({"credentials": {account: password}}),
            "the gateway's chart",
        ),
        out / "accounts.conf": (
            _accounts_block(Subjects(config.name), gateway_password, passwords),
            "NATS servers of your own: include it, and restart them",
        ),
    }
    for path, (text, _) in files.items():
        _write(path, text)
    return {path: use for path, (_, use) in files.items()} | {gateway_url: "the gateways of those servers"}


def _password_in(path: Path) -> str | None:
    from spanloom_schemas.parsing.documents import read_text

    if not path.exists():
        return None
    password = read_text(path).rpartition("@")[0].rpartition(":")[2]
    if not (password.isascii() and password.isalnum()):
        raise InputError("expected the URL that `enrol` wrote; remove it for a new one", source=str(path))
    return password


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_private(path, text.encode())


def _edge_account(cluster: str) -> str:
    return f"edge-{cluster}"


def _accounts_block(subjects: Subjects, gateway_password: str, edge_passwords: Mapping[str, str]) -> str:
    """Returns the `accounts` block of the NATS servers, as the gateway's chart also renders it.

    Each edge has its own account, because permissions do not cover reply subjects: in a shared account, an
    edge could have an acknowledgement stored among the gateway's decisions. `edge_passwords` are by cluster.
    """
    edges = {_edge_account(cluster): password for cluster, password in edge_passwords.items()}
    passwords = {_GATEWAY_ACCOUNT: gateway_password} | edges
    exports: dict[str, _Entries] = {name: [] for name in passwords}
    imports: dict[str, _Entries] = {name: [] for name in passwords}
    for cluster in edge_passwords:
        edge = _edge_account(cluster)
        for kind, subject, exporter, importer in (
            ("stream", subjects.assignments(cluster), _GATEWAY_ACCOUNT, edge),
            ("service", subjects.observations(cluster), _GATEWAY_ACCOUNT, edge),
            ("service", subjects.heartbeats(cluster), _GATEWAY_ACCOUNT, edge),
            ("service", subjects.submissions(cluster), _GATEWAY_ACCOUNT, edge),
            ("service", subjects.worker_logs(cluster), edge, _GATEWAY_ACCOUNT),
            ("service", subjects.sessions(cluster), edge, _GATEWAY_ACCOUNT),
            ("service", monitor_subject(subjects, cluster), edge, _GATEWAY_ACCOUNT),
        ):
            exports[exporter].append({kind: subject, "accounts": [importer]})
            imports[importer].append({kind: {"account": exporter, "subject": subject}})
    accounts = {
        name: {
            "jetstream": "enabled" if name == _GATEWAY_ACCOUNT else "disabled",
            "users": [{"user": name, "password": password}],
            "exports": exports[name],
            "imports": imports[name],
        }
        for name, password in passwords.items()
    }
    return f"accounts: {json.dumps(accounts, indent=2)}\n"
