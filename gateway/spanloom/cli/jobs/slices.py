"""`slice create`, `list`, `resize` and `delete`: manage slices, which are standing sets of GPUs."""

import time
from typing import get_args

import click

from spanloom.cli.options import json_option, validate_options
from spanloom.cli.output import duration, echo, print_json, print_table
from spanloom.client import CommandClient, connect
from spanloom.client.routes import new_key
from spanloom.errors import CommandError
from spanloom_schemas.api.jobs import SliceList, SliceView
from spanloom_schemas.errors import count, first_few
from spanloom_schemas.spec.hardware import Machine
from spanloom_schemas.spec.job import JobSpec, SliceChange

_PATH = "/v1/slices"
_SETTLE_WAIT_S = 3
_SETTLE_POLL_S = 0.05
_SECONDS = click.FloatRange(min=0, min_open=True)

_tenant_option = click.option("--tenant", metavar="PATH", help="Whose slice.")


@click.group("slice")
def slice() -> None:
    """Hold a standing set of GPUs, with a queue of its own."""


@slice.command()
@click.argument("name")
@click.option("--gpus", type=click.IntRange(min=1), required=True, help="Any number.")
@click.option("--min-gpus", type=click.IntRange(min=1), help="It may run with as few as this.")
@_tenant_option
@click.option("--gpu-model", "models", metavar="MODEL", multiple=True, help="A GPU model that will do.")
@click.option("--within", metavar="LEVEL", help="A hard bound, such as rack; region lets it span.")
@click.option("--machine", type=click.Choice(get_args(Machine)), help="Only such nodes.")
@click.option("--exclusive", is_flag=True, help="Share no node with another tenant.")
@click.option("--lifetime-s", type=_SECONDS, help="It ends this long after it first starts.")
@click.option("--idle-timeout-s", type=_SECONDS, help="It ends after this long with no job.")
@json_option
def create(models: tuple[str, ...], as_json: bool, **keys: object) -> None:
    """Ask for a slice. For more keys, submit a job file with `kind: slice`."""
    keys |= {"kind": "slice", "accelerator": {"models": models or None}}
    spec = validate_options(keys, JobSpec)
    client = connect()
    _show(client, client.call("POST", _PATH, SliceView, spec, key=new_key()), as_json)


@slice.command("list")
@_tenant_option
@json_option
def list_slices(tenant: str | None, as_json: bool) -> None:
    """List slices, and how full each is."""
    found = _slices(connect(), tenant)
    if as_json:
        print_json(SliceList(found))
    elif found:
        headings = ("ID", "NAME", "TENANT", "STATE", "GPUS", "HELD", "BUSY", "RUNNING", "WAITING", "ENDS IN")
        print_table(headings, map(_row, found))
        echo(*(line for view in found for line in _taken(view)))
    else:
        echo("No slices.")


@slice.command()
@click.argument("name")
@click.argument("gpus", type=click.IntRange(min=1))
@_tenant_option
@json_option
def resize(name: str, gpus: int, tenant: str | None, as_json: bool) -> None:
    """Change a slice's size. Jobs that no longer fit checkpoint, and wait in it."""
    client = connect()
    path = f"{_PATH}/{_find(client, name, tenant).id}"
    _show(client, client.call("PATCH", path, SliceView, SliceChange(gpus)), as_json)


@slice.command()
@click.argument("name")
@_tenant_option
@json_option
def delete(name: str, tenant: str | None, as_json: bool) -> None:
    """Give a slice's GPUs back, and cancel the jobs in it."""
    client = connect()
    _show(client, client.call("DELETE", f"{_PATH}/{_find(client, name, tenant).id}", SliceView), as_json)


def _slices(client: CommandClient, tenant: str | None) -> list[SliceView]:
    views = client.slices()
    return [view for view in views if tenant is None or f"{view.tenant}/".startswith(f"{tenant}/")]


def _find(client: CommandClient, name: str, tenant: str | None) -> SliceView:
    found = [view for view in _slices(client, tenant) if name in (view.id, view.name)]
    if not found:
        raise CommandError(f"no slice has the name or id {name!r}. `spanloom slice list` lists them.")
    if len(found) > 1:
        tenants = first_few([view.tenant for view in found])
        raise CommandError(f"{tenants} each have a slice called {name}. Add --tenant.")
    return found[0]


def _is_settled(view: SliceView) -> bool:
    if view.state == "queued":
        return view.reason is not None and view.reason.code != "about_to_start"
    return view.state == "cancelled" or (view.state == "running" and view.held_gpus == view.gpus)


def _show(client: CommandClient, view: SliceView, as_json: bool) -> None:
    deadline_s = time.monotonic() + _SETTLE_WAIT_S
    while not _is_settled(view) and time.monotonic() < deadline_s:
        time.sleep(_SETTLE_POLL_S)
        view = client.get(f"{_PATH}/{view.id}", SliceView)
    if as_json:
        print_json(view)
        return
    held = f" with {count(view.held_gpus, 'GPU')} on {count(view.nodes, 'node')}" if view.held_gpus else ""
    reason = f": {view.reason.message}" if view.reason and view.reason.code != "cancelled" else ""
    echo(f"Slice {view.name} ({view.id}) is {view.state}{held}{reason}.", *_taken(view))


def _taken(view: SliceView) -> list[str]:
    return [
        f"Other pods have GPUs {', '.join(map(str, each.gpus))} of {each.node} in {each.cluster}, "
        f"which slice {view.name} holds."
        for each in view.taken
    ]


def _row(view: SliceView) -> tuple[object, ...]:
    ends_in = None if view.expires_s is None else duration(view.expires_s - time.time())
    use = (view.gpus, view.held_gpus, view.busy_gpus, view.running_jobs, view.waiting_jobs)
    return (view.id, view.name, view.tenant, view.state, *use, ends_in)
