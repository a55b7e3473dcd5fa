"""`completion`, and what the shell is offered for jobs and files."""

import contextlib
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from spanloom.cli.options import json_option
from spanloom.cli.output import print_json
from spanloom.errors import CommandError
from spanloom_schemas.errors import InputError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# A shell hangs while it waits for an answer.
_TIMEOUT_S = 2
_MAX_JOBS = 500


@click.command()
@click.argument("shell", type=click.Choice(("bash", "zsh", "fish")))
@json_option
def completion(shell: str, as_json: bool) -> None:
    """Print the script with which a shell completes commands, options and jobs."""
    from click.shell_completion import get_completion_class

    writer = get_completion_class(shell)
    assert writer is not None
    main = click.get_current_context().find_root().command
    script = writer(main, {}, "spanloom", "_SPANLOOM_COMPLETE").source()
    if as_json:
        print_json({"shell": shell, "script": script})
    else:
        click.echo(script)


class _Job(click.types.StringParamType):
    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        from spanloom.cli.lookup import newest_jobs
        from spanloom.client import CommandClient

        offers: dict[str, str] = {}
        with contextlib.suppress(CommandError, InputError):
            client = CommandClient(timeout_s=_TIMEOUT_S, retries=0)
            for job in islice(newest_jobs(client, text=incomplete, limit=_MAX_JOBS), _MAX_JOBS):
                # Bash would put a name on the line unquoted, and others choose the names.
                is_plain = job.name.isascii() and job.name.translate(dict.fromkeys(b"-_.")).isalnum()
                if is_plain and job.name.startswith(incomplete):
                    offers.setdefault(job.name, job.state)
                elif job.id.startswith(incomplete):
                    offers[job.id] = job.state
        return [CompletionItem(word, help=state) for word, state in offers.items()]


def add_completions(command: click.Command) -> None:
    for parameter in command.params:
        if isinstance(parameter.type, click.types.FuncParamType) and parameter.type.func is Path:
            parameter.type = click.Path(readable=False, path_type=Path)  # its reader says what is wrong
        elif parameter.name in ("job", "service") and parameter.type is click.STRING:
            parameter.type = _Job()
