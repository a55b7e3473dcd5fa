"""Prints text, tables, JSON and progress bars, with control characters in names and logs escaped."""

import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest

import click
import msgspec

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
# A pipe has no edge to wrap at.
_PIPE_WIDTH = 10_000
_GAP = "  "
_PROGRESS_DELAY_S = 0.5
_REDRAW_S = 0.1


def printable(text: str) -> str:
    """Escapes control characters, so that a job's name or output cannot drive the reader's terminal."""
    return text.translate(_ESCAPES)


def echo(*lines: str) -> None:
    for line in lines:
        click.echo(printable(line))


def warn(line: str) -> None:
    click.echo(printable(line), err=True)


def print_json(value: object) -> None:
    """Prints JSON: indented on a terminal, and on one line in a pipe."""
    encoded = msgspec.json.encode(value)
    click.echo(msgspec.json.format(encoded) if sys.stdout.isatty() else encoded)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.cells import cell_len

    lines = [list(headings), *([printable(_cell(value)) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
    max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_WIDTH
    if sum(widths) + len(_GAP) * (len(widths) - 1) > max_width:
        click.echo(_wrapped_table(lines, max_width))
        return
    for line in lines:
        padded = (text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=False))
        click.echo(_GAP.join(padded).rstrip())


def _wrapped_table(lines: list[list[str]], width: int) -> str:
    """Renders a table that is too wide. Only this case uses rich's tables, which are slow to import."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(heading, overflow="fold") for heading in lines[0]), box=None, pad_edge=False)
    for line in lines[1:]:
        table.add_row(*map(Text, line))
    console = Console(width=width, color_system=None)
    with console.capture() as rendered:
        console.print(table)
    return "\n".join(line.rstrip() for line in rendered.get().splitlines())


def number(value: float) -> str:
    return f"{value:,.2f}".rstrip("0").rstrip(".")


def state_counts(jobs: Mapping[str, int]) -> str:
    return ", ".join(f"{amount:,} {state}" for state, amount in jobs.items() if amount) or "none"


def amounts(by_resource: Mapping[str, float]) -> str:
    return ", ".join(f"{number(amount)} {resource}" for resource, amount in by_resource.items())


def duration(seconds: float) -> str:
    for unit, length_s in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds // length_s:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _cell(value: object) -> str:
    if value is None or value == "":
        return "-"
    return number(value) if isinstance(value, int | float) else re.sub(r"[\n\t]", " ", str(value))


@contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Draws a bar on standard error, if that is a terminal and the work lasts a while.

    Yields a function to call with the amount done so far. With no total, the bar only pulses.
    """
    done, finished = [0.0], threading.Event()

    def draw() -> None:
        if not sys.stderr.isatty() or finished.wait(_PROGRESS_DELAY_S):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=total)
            while not finished.wait(_REDRAW_S):
                bar.update(task, completed=done[0])

    def update(amount: float) -> None:
        done[0] = amount

    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield update
    finally:
        finished.set()
        thread.join()
