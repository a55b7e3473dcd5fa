"""`submit` and `plan`: send the jobs of a file or of the command line, or show where they would run."""

import contextlib
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import click
from msgspec.structs import replace

from spanloom.cli.display import show_plan, show_submitted
from spanloom.cli.jobs.arguments import (
    JobArguments,
    TrailingCommand,
    job_arguments,
    leaf_tenants,
    trailing_command,
)
from spanloom.cli.jobs.shell import interact
from spanloom.cli.jobs.wait import await_decision, is_settled, wait_and_exit
from spanloom.cli.options import json_option
from spanloom.cli.output import echo, print_json
from spanloom.client import Client, RefusalError, UnavailableError, connect, is_header_safe
from spanloom.client.routes import new_key
from spanloom.errors import CommandError
from spanloom_schemas.api.jobs import JobRecord, Plan
from spanloom_schemas.errors import InputError, first_few
from spanloom_schemas.spec.job import JobSpec


@click.command(cls=TrailingCommand)
@job_arguments
@click.option("-w", "--wait", is_flag=True, help="Wait for its end, and exit with its status.")
@click.option("-f", "--follow", is_flag=True, help="The same, and print worker 0's output meanwhile.")
@click.option(
    "-i", "--interactive", is_flag=True, help="Open a shell in it, or COMMAND, and end it with that."
)
@click.option("--idempotency-key", metavar="KEY", help="Submissions with the same key make one job.")
@json_option
def submit(
    arguments: JobArguments,
    wait: bool,
    follow: bool,
    interactive: bool,
    idempotency_key: str | None,
    as_json: bool,
) -> None:
    """Submit a job, and show where it runs or why it waits.

    FILE is a job file, a Kubernetes manifest or an sbatch script, and - is standard input. Options
    override what it says.
    """
    key = idempotency_key or new_key()
    if not is_header_safe(key):
        raise click.BadParameter("expected one word of printable ASCII", param_hint="--idempotency-key")
    specs = arguments.specs(lambda: leaf_tenants(connect().tenants().tenants))
    specs = [_for_a_shell(specs, wait or follow or as_json)] if interactive else specs
    client, jobs = connect(), []
    ids: dict[int, str] = {}
    for index, (at, earlier) in enumerate(_in_order(specs, arguments.source).items()):
        # By id, or another submission of the same file could come between.
        after = tuple(ids[earlier[name]] if name in earlier else name for name in specs[at].after)
        spec = replace(specs[at], after=after)
        source = f"{arguments.source}: {spec.name}" if len(specs) > 1 else arguments.source
        try:
            job = _send(client, spec, f"{key}-{index}" if index else key, source)
        except UnavailableError as error:
            advice = f"It may have been recorded. To try again safely, add --idempotency-key {key}"
            raise CommandError(f"{source}: {error}\n{advice}") from error
        ids[at] = job.id
        why = await_decision(client, job, is_settled)
        jobs.append(why.job)
        if not as_json:
            # Under --follow, standard output is kept for what the job prints.
            with contextlib.redirect_stdout(sys.stderr if follow or interactive else sys.stdout):
                if index:
                    echo("")
                show_submitted(why)
        elif not (wait or follow):
            print_json(why.job)
    if interactive:
        interact(client, jobs[0], trailing_command())
    if wait or follow:
        wait_and_exit(client, jobs, follow, as_json)


def _in_order(specs: list[JobSpec], source: str) -> dict[int, dict[str, int]]:
    """Returns the jobs' positions, each after its dependencies, with those that are in the file by name."""
    last = {spec.name: at for at, spec in enumerate(specs)}
    above: dict[str, int] = {}
    needs: dict[int, dict[str, int]] = {}
    for at, spec in enumerate(specs):
        found = {name: above.get(name, last.get(name, at)) for name in spec.after}
        needs[at] = {name: other for name, other in found.items() if other != at}
        above[spec.name] = at
    if all(other < at for at, named in needs.items() for other in named.values()):
        return needs  # the file's order decides the jobs' age
    sorter = TopologicalSorter({at: named.values() for at, named in needs.items()})
    try:
        return {at: needs[at] for at in sorter.static_order()}
    except CycleError as error:
        cycle = first_few([specs[at].name for at in error.args[1][1:]])
        raise InputError(
            f"{cycle} wait for each other, so none could start", place="after", source=source
        ) from None


def _for_a_shell(specs: list[JobSpec], has_other_output: bool) -> JobSpec:
    if has_other_output or len(specs) != 1:
        raise click.UsageError("--interactive takes one job, and none of --wait, --follow and --json")
    return replace(specs[0], interactive=True, command=None)


def _send(client: Client, spec: JobSpec, key: str, source: str) -> JobRecord:
    try:
        return client.submit(spec, key=key)
    except RefusalError as error:
        if _is_invalid(client, spec):
            raise InputError(str(error), source=source) from error
        raise CommandError(f"{source}: {error}") from error


def _is_invalid(client: Client, spec: JobSpec) -> bool:
    """Returns whether the job itself is invalid. A plan refuses only that, not a job that is too large."""
    try:
        client.plan(spec)
    except CommandError as error:
        return isinstance(error, RefusalError)
    return False


@click.command(cls=TrailingCommand)
@job_arguments
@click.option(
    "--region", type=Path, metavar="REGION", help="Plan on this region file, empty, with no server."
)
@json_option
def plan(arguments: JobArguments, region: Path | None, as_json: bool) -> None:
    """Show where a job would run, and change nothing.

    It takes what `submit` does. Each job of a file is planned as if it were alone.
    """
    for index, (name, answer) in enumerate(
        _plan_offline(arguments, region) if region else _plan_live(arguments)
    ):
        if as_json:
            print_json(answer)
            continue
        if index:
            echo("")
        show_plan(name, answer)


def _plan_live(arguments: JobArguments) -> Iterator[tuple[str, Plan]]:
    for spec in arguments.specs(lambda: leaf_tenants(connect().tenants().tenants)):
        try:
            yield spec.name, connect().plan(spec)
        except RefusalError as error:
            raise InputError(str(error), source=arguments.source) from error


def _plan_offline(arguments: JobArguments, path: Path) -> Iterator[tuple[str, Plan]]:
    from spanloom.files.region import leaf_paths, load_region
    from spanloom_gateway.core.commands import RefusedError
    from spanloom_sim.simulate import plan_offline

    region = load_region(path)
    for spec in arguments.specs(lambda: leaf_paths(region.config.tenants)):
        try:
            yield spec.name, plan_offline(region, spec)
        except RefusedError as error:
            raise InputError(str(error), source=arguments.source) from error
