"""`scale`, `update` and `endpoints`: change a service, and list where it listens."""

import time
from pathlib import Path

import click
import msgspec

from spanloom.cli.display import describe_service, headline
from spanloom.cli.jobs.lookup import find_job
from spanloom.cli.options import json_option, validate_options
from spanloom.cli.output import echo, print_json, print_table
from spanloom.client import Client, connect
from spanloom.client.routes import job_path
from spanloom.client.watch import has_ended
from spanloom.errors import CommandError
from spanloom_schemas.api.jobs import Endpoints, JobRecord
from spanloom_schemas.spec.job import MAX_REPLICAS, JobChange

_POLL_S = 0.25
_DECISION_POLLS = 12

_wait_option = click.option("--wait", is_flag=True, help="Until every replica is ready and up to date.")


@click.command()
@click.argument("service")
@click.argument("replicas", metavar="N", type=click.IntRange(0, MAX_REPLICAS))
@_wait_option
@json_option
def scale(service: str, replicas: int, wait: bool, as_json: bool) -> None:
    """Set how many replicas a service has."""
    _change(service, JobChange(replicas=replicas), wait, as_json)


@click.command()
@click.argument("service")
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--image", help="The new image.")
@click.option("--env", "settings", metavar="NAME=VALUE", multiple=True, help="Set a variable.")
@click.option("--unset", metavar="NAME", multiple=True, help="Remove a variable.")
@click.option("--file", type=Path, help="A file of keys to change, such as `schedule` or `template`.")
@_wait_option
@json_option
def update(
    service: str,
    command: tuple[str, ...],
    image: str | None,
    settings: tuple[str, ...],
    unset: tuple[str, ...],
    file: Path | None,
    wait: bool,
    as_json: bool,
) -> None:
    """Change what a service runs, a few replicas at a time."""
    from spanloom_schemas.parsing.documents import load_document

    if any("=" not in setting for setting in settings):
        raise click.BadParameter("expected NAME=VALUE", param_hint="--env")
    keys = msgspec.to_builtins(load_document(file, JobChange)) if file else {}
    env = keys.get("env", {}) | dict(setting.split("=", 1) for setting in settings) | dict.fromkeys(unset)
    keys |= {"image": image} if image is not None else {}
    keys |= {key: value for key, value in (("command", command), ("env", env)) if value}
    if not keys:
        raise click.UsageError("say what changes: --image, --env, --unset, --file or a command")
    _change(service, validate_options(keys, JobChange), wait, as_json)


@click.command()
@click.argument("service")
@json_option
def endpoints(service: str, as_json: bool) -> None:
    """List the addresses of a service's ready replicas."""
    client = connect()
    listed = Endpoints(client.endpoints(find_job(client, service)))
    rows = [
        (endpoint.replica, endpoint.revision, endpoint.cluster, endpoint.address, name, str(port))
        for endpoint in listed.endpoints
        for name, port in endpoint.ports.items()
    ]
    if as_json:
        print_json(listed)
    elif rows:
        print_table(("REPLICA", "REVISION", "CLUSTER", "ADDRESS", "NAME", "PORT"), rows)
    else:
        echo(f"No replica is ready on a port. Try `spanloom why {service}`.")


def _change(service: str, change: JobChange, wait: bool, as_json: bool) -> None:
    client = connect()
    path = job_path(find_job(client, service, to_change=True))
    job = _follow(client, client.call("PATCH", path, JobRecord, change), wait)
    if as_json:
        print_json(job)
    else:
        echo(headline(job), *describe_service(job), *([job.reason.message] if job.reason else []))
    if wait and not _is_complete(job):
        cause = job.reason.code if job.reason else job.state
        raise CommandError(f"{job.name} did not become ready ({cause}). `spanloom why {job.id}` says more.")


def _follow(client: Client, job: JobRecord, wait: bool) -> JobRecord:
    """Polls until the scheduler has acted on a change or, with `wait`, until the rollout has ended."""
    polls = 0
    while not (_is_complete(job) or _is_stuck(job)) and (wait or polls < _DECISION_POLLS):
        time.sleep(_POLL_S)
        job, polls = client.job(job), polls + 1
        if not wait and (job.reason is None or job.reason.code != "about_to_start"):
            break
    return job


def _is_complete(job: JobRecord) -> bool:
    status = job.serving
    return status is None or (not has_ended(job) and status.wanted == status.updated == status.running)


def _is_stuck(job: JobRecord) -> bool:
    return has_ended(job) or (job.reason is not None and job.reason.code in ("rollout_halted", "suspended"))
