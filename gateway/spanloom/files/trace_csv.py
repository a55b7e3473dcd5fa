"""Reads a CSV trace's table, numbers and times. A cell that could mean two things is refused."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice

from msgspec import Struct

from spanloom_schemas.errors import InputError, count, describe_unknown, join_words, quote

# Each role's normalized headings, best first, for a column that no flag names.
_USUAL_HEADINGS = {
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


SPREADSHEET_DAYS = "days"  # a date format
_LIKE_A_DATE = re.compile(r"\d[-/:]\d|\.\d\d?\.|[A-Za-z]{3}")
_SPACERS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")  # between thousands
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+|\d+|(?=[{mark}]\d))(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_CLOCK = re.compile(r"(?:(\d{1,6})(?:-| days?,? ))?(\d{1,9}):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_SLURM_GPUS = re.compile(r"(?:^|,)gres/gpu(:[^=,]+)?=(\d{1,9})")
_MAX_NUMBER = 10**15


class Table(Struct, frozen=True):
    """A trace's rows. A column's role is what it holds: a key of `_USUAL_HEADINGS`."""

    separator: str
    header: list[str]
    columns: dict[str, int]  # the index of each role's column
    rows: Iterator[tuple[int, list[str]]]  # each with its line

    def cells_by_role(self, row: list[str]) -> dict[str, str]:
        if any(row[len(self.header) :]):
            cause = f"has {count(len(row), 'cell')}, but the header has {len(self.header)}"
            raise InputError(f"{cause}; quote a cell with a separator in it")
        return {role: row[at] if at < len(row) else "" for role, at in self.columns.items()}

    def place_of(self, role: str) -> str:
        return f"column {quote(self.header[self.columns[role]])}"


def read_table(text: str, named: Mapping[str, str]) -> Table:
    """Returns the table in a CSV text. `named` has the headings that flags gave, by role."""
    separator, line, header = _find_header(text, named)
    columns = _columns_in(header, named)
    by_ends = bool(named.keys() & {"start", "end"}) or (
        "duration" not in columns and columns.keys() >= {"start", "end"}
    )
    for role in (*named, "gpus", "submit", *(("start", "end") if by_ends else ("duration",))):
        if role not in columns:
            raise InputError(_describe_missing(role, header, named), place=f"line {line}")
    for at in columns.values():
        if list(map(_normalize, header)).count(_normalize(header[at])) > 1:
            raise InputError(f"two columns are called {quote(header[at])}; rename one", place=f"line {line}")
    if by_ends:
        columns.pop("duration", None)
    rows = (
        (number, cells)
        for number, cells in _rows(text, separator)
        if number > line and cells != header and not _is_decoration(cells, len(header))
    )
    return Table(separator, header, columns, rows)


def _find_header(text: str, named: Mapping[str, str]) -> tuple[str, int, list[str]]:
    """Returns the separator, the line and the cells of the first row with the most known headings.

    `csv.Sniffer` would be misled by a title, and by commas in numbers and in Slurm's lists.
    """
    rows = []
    for separator in _SEPARATORS:
        with suppress(InputError):  # quotes need not make sense under the wrong separator
            for line, cells in islice(_rows(text, separator), _MAX_TITLE_LINES):
                rows.append((separator, line, cells))
    if not rows:
        raise InputError("is empty")
    return max(rows, key=lambda row: (len(_columns_in(row[2], named)), len(row[2]), -row[1]))


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each with the line on which it begins."""
    reader, line = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"is not CSV: {error}", place=f"line {line}") from None


def _normalize(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def _columns_in(header: list[str], named: Mapping[str, str]) -> dict[str, int]:
    places = {_normalize(heading): at for at, heading in enumerate(header)}
    columns = {}
    for role, usual in _USUAL_HEADINGS.items():
        if found := [key for key in ([_normalize(named[role])] if role in named else usual) if key in places]:
            columns[role] = places[found[0]]
    return columns


def _describe_missing(role: str, header: list[str], named: Mapping[str, str]) -> str:
    headings = list(filter(None, header))
    if role in named:
        return f"--{role}-column: {describe_unknown('column', named[role], headings)}"
    found = join_words(map(quote, headings[:30]), "and")
    return f"name a column with --{role}-column; the header has {found}"


def _is_decoration(cells: list[str], width: int) -> bool:
    """Returns whether a row is a comment, a total or a ruled line. A full row with a `#` is a job."""
    is_comment = cells[0].startswith("#") and sum(map(bool, cells)) < min(width, 3)
    return is_comment or _normalize(cells[0]) in _TOTALS or not "".join(cells).strip("-=+ ")


class CellFormat(Struct, frozen=True):
    """How a trace writes its numbers and times."""

    unit_s: float  # of a plain number that is a time or a duration
    decimal: str | None  # None: whichever a number shows
    date_format: str | None  # for strptime; None: ISO 8601
    is_point_decimal: bool = False  # in `1.234`, as it is where commas separate the cells

    def number(self, text: str) -> float:
        bare = _SPACERS.sub("", text).replace("\u2212", "-")
        readings = {
            mark: float(bare.replace("," if mark == "." else ".", "").replace(",", "."))
            for mark, pattern in _NUMBERS.items()
            if self.decimal in (None, mark) and pattern.fullmatch(bare)
        }
        if self.is_point_decimal and "." in readings and "." in bare:
            readings.pop(",", None)
        if len(set(readings.values())) > 1:
            cause = f"{quote(text)} may be {readings['.']:g} or {readings[',']:g}"
            raise InputError(f"{cause}; name the decimal mark with --decimal")
        if not readings or abs(value := readings.popitem()[1]) > _MAX_NUMBER:
            raise InputError(f"expected a number, got {quote(text)}")
        return value

    def whole(self, text: str) -> int:
        if not (value := self.number(text)).is_integer():
            raise InputError(f"expected a whole number, got {quote(text)}")
        return int(value)

    def gpus(self, text: str) -> int:
        """Returns the GPUs in a count, or in Slurm's list of trackable resources."""
        if "cpu=" in text:
            by_model = {model: int(count) for model, count in _SLURM_GPUS.findall(text)}
            return by_model.get("", sum(by_model.values()))  # a site may account only for named models
        return self.whole(text)

    def duration_s(self, text: str) -> float:
        if clock := _CLOCK.fullmatch(text):
            days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        if ":" in text:
            raise InputError(f"expected a number or [DAYS-]HOURS:MINUTES:SECONDS, got {quote(text)}")
        return self.number(text) * self.unit_s

    def time(self, text: str) -> float | datetime:
        """Returns seconds from any origin, or a date. A date with no zone is UTC."""
        if self.date_format == SPREADSHEET_DAYS:
            return self.number(text) * 86400
        if self.date_format is None and not _LIKE_A_DATE.search(text):
            return self.number(text) * self.unit_s
        with suppress(ValueError, re.error):
            if self.date_format:
                date = datetime.strptime(text, self.date_format)
            else:
                date = datetime.fromisoformat(text.removesuffix(" UTC"))
            return date if date.tzinfo else date.replace(tzinfo=UTC)
        if self.date_format:
            raise InputError(f"{quote(text)} is not a date of the form {quote(self.date_format)}")
        raise InputError(
            f"expected a number or a date such as 2025-03-01 14:00:00, got {quote(text)}; "
            "give any other form with --date-format, such as '%d/%m/%Y %H:%M'"
        )
