"""Finds the table in a CSV file: its separator, its header under any title, and the wanted columns."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from spanloom_schemas.errors import InputError
from spanloom_schemas.wording import listing, quote, unknown

# What each column is called when no flag names it, in order of preference and with only letters and digits.
USUAL_HEADINGS = {
    "gpus": ("gpus", "numgpu", "numgpus", "gpunum", "ngpus", "gpucount", "alloctres"),
    "submit": ("submit", "submittime", "submissiontime", "submitted", "submittedtime", "arrivaltime"),
    "duration": ("duration", "runtime", "elapsed"),
    "start": ("start", "starttime"),
    "end": ("end", "endtime"),
    "name": ("jobid", "id", "name", "jobname"),
    "tenant": ("tenant",),
    "priority": (),  # few schedulers' priorities mean what Spanloom's do
}
_TOTALS = ("total", "totals", "grandtotal")
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50


class Table(Struct, frozen=True):
    separator: str
    headings: dict[str, str]  # by what the column holds
    rows: Iterator[tuple[int, dict[str, str] | InputError]]  # each with its line


def read_table(text: str, named: Mapping[str, str]) -> Table:
    """`named` has the headings that flags gave, by what the column holds."""
    separator, line, header = _find_header(text, named)
    columns = _columns_in(header, named)
    if missing := _missing(columns, named):
        raise InputError(_explain(missing[0], header, named), place=f"line {line}")
    for at in columns.values():
        if sum(_key(heading) == _key(header[at]) for heading in header) > 1:
            raise InputError(f"two columns are called {quote(header[at])}", place=f"line {line}")
    if "duration" in columns and not named.keys() & {"start", "end"}:
        unused = {"start", "end"}
    else:
        unused = {"duration"}
    columns = {role: at for role, at in columns.items() if role not in unused}
    rows = (
        (number, _pick(cells, len(header), columns))
        for number, cells in _rows(text, separator)
        if number > line and cells != header and not _is_remark(cells, len(header))
    )
    return Table(separator, {role: header[at] for role, at in columns.items()}, rows)


def _find_header(text: str, named: Mapping[str, str]) -> tuple[str, int, list[str]]:
    """The first row with the most of the wanted columns, or else with the most cells."""
    rows = []
    for separator in _SEPARATORS:
        with suppress(InputError):  # quotes need not make sense under the wrong separator
            for line, cells in islice(_rows(text, separator), _MAX_TITLE_LINES):
                rows.append((separator, line, cells))
    if not rows:
        raise InputError("is empty")
    return max(rows, key=lambda row: (len(_columns_in(row[2], named)), len(row[2]), -row[1]))


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the line that it begins on."""
    reader, line = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"is not CSV: {error}", place=f"line {line}") from None


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def _columns_in(header: list[str], named: Mapping[str, str]) -> dict[str, int]:
    places = {_key(heading): at for at, heading in enumerate(header)}
    columns = {}
    for role, usual in USUAL_HEADINGS.items():
        if found := [key for key in ([_key(named[role])] if role in named else usual) if key in places]:
            columns[role] = places[found[0]]
    return columns


def _missing(columns: Mapping[str, int], named: Mapping[str, str]) -> list[str]:
    by_ends = named.keys() & {"start", "end"} or columns.keys() >= {"start", "end"}
    needed = (*named, "gpus", "submit", *(("start", "end") if by_ends else ("duration",)))
    return [role for role in needed if role not in columns]


def _explain(role: str, header: list[str], named: Mapping[str, str]) -> str:
    headings = [heading for heading in header if heading]
    if role in named:
        return f"--{role}-column: {unknown('column', named[role], headings)}"
    return f"name a column with --{role}-column; the header has {listing(map(quote, headings[:30]), 'and')}"


def _is_remark(cells: list[str], width: int) -> bool:
    """A comment, a total, or a rule. A job's name may begin with # too, but its row is full."""
    is_comment = cells[0].startswith("#") and sum(map(bool, cells)) < min(width, 3)
    return is_comment or _key(cells[0]) in _TOTALS or not "".join(cells).strip("-=+ ")


def _pick(cells: list[str], width: int, columns: Mapping[str, int]) -> dict[str, str] | InputError:
    if any(cells[width:]):
        return InputError(
            f"has {len(cells)} cells, but the header has {width}; quote a cell with a separator in it"
        )
    return {role: cells[at] if at < len(cells) else "" for role, at in columns.items()}
