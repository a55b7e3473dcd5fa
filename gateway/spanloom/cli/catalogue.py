"""The top-level group of commands, which imports each one only when it is wanted."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

import click

from spanloom.cli.completion import add_completions
from spanloom.cli.examples import add_examples
from spanloom.cli.failures import PlainFailures

Sections = Mapping[str, Mapping[str, Sequence[str]]]  # commands, by heading and module


class Catalogue(PlainFailures):
    def __init__(self, *, sections: Sections, **settings: Any) -> None:
        super().__init__(**settings)
        self._sections = sections
        self._modules = {
            name: module
            for section in sections.values()
            for module, names in section.items()
            for name in names
        }

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self._modules and cmd_name not in self.commands:
            command = getattr(import_module(f"spanloom.cli.{self._modules[cmd_name]}"), cmd_name)
            for path, leaf in _leaves(command, cmd_name):
                add_examples(leaf, path)
                add_completions(leaf)
            self.add_command(command)
        return self.commands.get(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self._modules and not args[0].startswith("-") and not ctx.resilient_parsing:
            from spanloom_schemas.errors import describe_unknown

            ctx.fail(describe_unknown("command", args[0], self._modules))
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self._modules))
        for heading, modules in self._sections.items():
            commands = {name: self.get_command(ctx, name) for names in modules.values() for name in names}
            with formatter.section(heading):
                formatter.write_dl(
                    [
                        (name.ljust(width), command.get_short_help_str(limit=120))
                        for name, command in commands.items()
                        if command
                    ]
                )


def _leaves(command: click.Command, path: str) -> Iterator[tuple[str, click.Command]]:
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            yield from _leaves(subcommand, f"{path} {name}")
    else:
        yield path, command
