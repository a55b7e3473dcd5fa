"""The top-level click group, which imports commands on demand, reports errors and completes arguments."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spanloom.cli.advice import advise_on_error
from spanloom.cli.output import warn
from spanloom.cli.registry import EXAMPLES, SECTIONS
from spanloom.errors import CommandError
from spanloom_schemas.errors import InputError, describe_unknown

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# A shell hangs while it waits for an answer.
_COMPLETION_TIMEOUT_S = 2
_MAX_COMPLETIONS = 500
_MODULES = {
    name: module for section in SECTIONS.values() for module, names in section.items() for name in names
}
# Click ends these quietly by itself.
_LEFT_TO_CLICK = (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError)


class ErrorReportingGroup(click.Group):
    """Turns any exception from a command into one message and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
        try:
            super().invoke(ctx)
            sys.stdout.flush()  # here, and not at exit, where a closed pipe would be reported noisily
        except _LEFT_TO_CLICK:
            raise
        except Exception as error:
            if os.environ.get("SPANLOOM_DEBUG"):
                raise
            warn("\n".join((f"Error: {_describe(error)}", *advise_on_error(error))))
            ctx.exit(2 if isinstance(error, InputError) else 1)


def _describe(error: Exception) -> str:
    if isinstance(error, InputError | CommandError | OSError):
        return str(error)
    return f"{error!r}. This is a fault in Spanloom: set SPANLOOM_DEBUG=1 to see where."


class LazyGroup(ErrorReportingGroup):
    """Imports each command of the registry when it is first needed, and lists them under headings."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _MODULES and cmd_name not in self.commands:
            command = getattr(import_module(f"spanloom.cli.{_MODULES[cmd_name]}"), cmd_name)
            for path, leaf in _leaf_commands(command, cmd_name):
                _add_examples(leaf, path)
                _add_completions(leaf)
            self.add_command(command)
        return self.commands.get(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(describe_unknown("command", args[0], _MODULES))
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for heading, modules in SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for names in modules.values() for name in names}
            with formatter.section(heading):
                formatter.write_dl(
                    [
                        (name.ljust(width), command.get_short_help_str(limit=120))
                        for name, command in commands.items()
                        if command
                    ]
                )


def _leaf_commands(command: click.Command, path: str) -> Iterator[tuple[str, click.Command]]:
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            yield from _leaf_commands(subcommand, f"{path} {name}")
    else:
        yield path, command


class _JobName(click.types.StringParamType):
    """An argument that the shell completes with the names and ids of recent jobs."""

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        from spanloom.cli.jobs.lookup import newest_jobs
        from spanloom.client import CommandClient

        states: dict[str, str] = {}
        with contextlib.suppress(CommandError, InputError):
            client = CommandClient(timeout_s=_COMPLETION_TIMEOUT_S, retries=0)
            for job in islice(newest_jobs(client, text=incomplete, limit=_MAX_COMPLETIONS), _MAX_COMPLETIONS):
                # Bash inserts a completion unquoted, and other users choose the names.
                is_plain = job.name.isascii() and job.name.translate(dict.fromkeys(b"-_.")).isalnum()
                if is_plain and job.name.startswith(incomplete):
                    states.setdefault(job.name, job.state)
                elif job.id.startswith(incomplete):
                    states[job.id] = job.state
        return [CompletionItem(word, help=state) for word, state in states.items()]


def _add_examples(command: click.Command, path: str) -> None:
    if lines := [f"spanloom {path} {arguments}".rstrip() for arguments in EXAMPLES.get(path, ())]:
        command.epilog = "\n".join(("\b", "Examples:", *(f"  {line}" for line in lines)))  # \b: do not rewrap


def _add_completions(command: click.Command) -> None:
    for parameter in command.params:
        if isinstance(parameter.type, click.types.FuncParamType) and parameter.type.func is Path:
            parameter.type = click.Path(readable=False, path_type=Path)  # the file's reader reports errors
        elif parameter.name in ("job", "service") and parameter.type is click.STRING:
            parameter.type = _JobName()
