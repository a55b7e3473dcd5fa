"""Reads a log from an export or an archive folder, and parses the options that name a position in it."""

import contextlib
import functools
import io
import json
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import click

from spanloom.cli.output import printable, progress
from spanloom.errors import CommandError
from spanloom_schemas.errors import InputError

LogPosition = tuple[int | None, float | None]  # a sequence, or else a Unix time

log_argument = click.argument("log", type=Path)


def unix_time(text: str) -> float:
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        return float(text)
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise ValueError("expected a Unix time, or a time such as 2030-01-31T09:00Z") from None


def sequence_or_time(text: str) -> LogPosition:
    if re.fullmatch(r"[0-9]{1,9}", text):  # Unix time has had ten digits since 2001
        return int(text), None
    try:
        return None, unix_time(text)
    except ValueError:
        raise ValueError("expected a sequence, a Unix time, or a time such as 2030-01-31T09:00Z") from None


def format_time(time_s: float | None) -> str | None:
    return None if time_s is None else f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%dT%H:%M:%SZ}"


@contextlib.contextmanager
def log_lines(path: Path) -> Iterator[Iterator[bytes]]:
    """Yields a stream of the log's lines in UTF-8, even if PowerShell saved the export as UTF-16.

    While it is open, a job that cannot be shown draws a warning, and does not stop the command.
    """
    from spanloom_gateway.core import faults

    with (
        faults.reported_to(lambda job_id, error: _warn(f"job {job_id} is shown only in part: {error!r}")),
        _lines(path) as lines,
    ):
        yield lines


@functools.cache
def _warn(warning: str) -> None:
    click.echo(f"Warning: {printable(warning)}", err=True)


@contextlib.contextmanager
def _lines(path: Path) -> Iterator[Iterator[bytes]]:
    from spanloom_schemas.log.chain import BrokenLogError

    try:
        if path.is_dir():
            with progress("Reading the archive"):
                yield _archived_lines(path)
            return
        with path.open("rb") as file, progress("Reading the log", path.stat().st_size or None) as on_progress:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek()), "replace", newline="\n")
            yield _with_progress((line.encode() for line in text), on_progress)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=str(path)) from error
    except InputError as error:
        raise error.within(str(path)) from error
    except BrokenLogError as error:
        raise CommandError(f"{path}: {error}") from error


def _with_progress(lines: Iterator[bytes], on_progress: Callable[[float], None]) -> Iterator[bytes]:
    read_bytes = 0
    for line in lines:
        read_bytes += len(line)
        on_progress(read_bytes)
        yield line


def _archived_lines(folder: Path) -> Iterator[bytes]:
    from spanloom_gateway.fold.archive import Archive

    archive = Archive(folder)
    if not archive.starts():
        raise InputError("holds no archive. That of `spanloom up` is `archive`, inside its data folder")
    return archive.texts()
