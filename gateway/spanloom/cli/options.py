"""The options that several commands share, and the validation of their values."""

import re
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from spanloom.settings import NATS_URL_VARIABLE
from spanloom_schemas.errors import InputError

T = TypeVar("T")
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

COMMAND_LINE = "the command line"
_MAX_REPLICAS = 5  # JetStream's limit

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
json_logs_option = click.option("--json", "as_json", is_flag=True, help="Log one JSON object a line.")
replicas_option = click.option(
    "--replicas", type=click.IntRange(1, _MAX_REPLICAS), default=1, help="Copies of the log."
)
max_processes_option = click.option(
    "--most-processes",
    "max_processes",
    type=click.IntRange(min=1),
    help="The most worker processes that an edge runs at once.",
)
kubeconfig_option = click.option(
    "--kubeconfig", type=Path, metavar="FILE", help="Default: the service account of this pod."
)
kinds_option = click.option(
    "--kinds",
    type=Path,
    metavar="FILE",
    envvar="SPANLOOM_KINDS",
    callback=lambda _context, _option, path: _load_kinds(path) if path else (),
    help="More rows for the table of workload kinds.",
)


def _load_kinds(path: Path) -> object:
    from spanloom_schemas.parsing.documents import load_document
    from spanloom_schemas.spec.workload_kinds import WorkloadKind

    return load_document(path, tuple[WorkloadKind, ...])


def nats_option(*, required: bool) -> Decorator:
    return click.option(
        "--nats-url",
        type=_nats_url,
        metavar="URL",
        envvar=NATS_URL_VARIABLE,
        required=required,
        help=f"An existing NATS server. Give a URL that holds a credential in {NATS_URL_VARIABLE} instead.",
    )


def option_group(*options: Decorator) -> Decorator:
    """Returns one decorator that adds all the options, in the order in which `--help` lists them."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def validate_options(keys: object, type_: type[T]) -> T:
    """Validates option values by a file's rules. Unchecked, `nan` would be sent as null, or no limit."""
    from spanloom_schemas.parsing.convert import convert_tree

    try:
        return convert_tree(_as_lists(keys), type_)
    except InputError as error:
        raise error.within(COMMAND_LINE) from None


def object_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", text):
        raise ValueError("expected the name of a Kubernetes object")
    return text


def _nats_url(text: str) -> str:
    parts = urllib.parse.urlsplit(text)
    if parts.scheme not in ("nats", "tls") or not parts.hostname or parts.port == 0:
        raise ValueError("expected an address such as nats://127.0.0.1:4222")
    return text


def _as_lists(tree: object) -> object:
    if isinstance(tree, dict):
        return {key: _as_lists(value) for key, value in tree.items()}
    return list(map(_as_lists, tree)) if isinstance(tree, list | tuple) else tree
