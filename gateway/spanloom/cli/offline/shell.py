"""`completion` and `schema`: print what shells and editors need to complete commands and files."""

from importlib import import_module
from typing import Any, get_args

import click
import msgspec

from spanloom.cli.options import json_option
from spanloom.cli.output import print_json

_TYPES = {
    "job": ("spanloom_schemas.spec.job", "JobSpec"),
    "region": ("spanloom.files.region_file", "RegionFile"),
    "scenario": ("spanloom.files.scenario", "ScenarioFile"),
    "edge": ("spanloom_schemas.spec.edge", "EdgeConfig"),
}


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


@click.command()
@click.argument("kind", type=click.Choice(list(_TYPES)))
@click.option("--json", is_flag=True, expose_value=False, help="A schema is always JSON.")
def schema(kind: str) -> None:
    """Print the JSON Schema of a kind of file, for an editor."""
    module, name = _TYPES[kind]
    written = _for_editors(msgspec.json.schema(getattr(import_module(module), name)))
    document = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | written
    click.echo(msgspec.json.format(msgspec.json.encode(document)))


def _for_editors(tree: Any) -> Any:
    from spanloom_schemas.values import Argument

    if isinstance(tree, list):
        return list(map(_for_editors, tree))
    if not isinstance(tree, dict):
        return tree
    changed = {key: _for_editors(value) for key, value in tree.items()}
    if isinstance(pattern := tree.get("pattern"), str):
        changed["pattern"] = pattern.replace(r"\Z", "$")  # ECMAScript's `$` is Python's `\Z`
        if pattern == get_args(Argument)[1].pattern:  # in YAML, `[sleep, 5]` is read as text
            changed["type"] = ["string", "number", "boolean"]
    return changed
