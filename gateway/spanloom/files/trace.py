"""Turns a CSV job trace into a scenario."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from spanloom.files.region import leaf_paths
from spanloom.files.trace_csv import SPREADSHEET_DAYS, CellFormat, Table, read_table
from spanloom_schemas.errors import InputError, count, describe_unknown, errors_in, quote
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.parsing.documents import read_text
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.region import DEFAULT_TENANT, Region, Tenant
from spanloom_schemas.spec.scenario import Scenario, ScenarioJob
from spanloom_schemas.values import Amount, Count, Name, Priority

T = TypeVar("T")

_DAYS_2000_TO_2050 = range(36526, 54789)  # as spreadsheets count them
_SLURM_STEP = re.compile(r"[0-9_+]+\.(batch|extern|interactive|[0-9]+)")


class SavingHabit(Struct, frozen=True):
    """How all the jobs of a trace save."""

    checkpoint_s: float | None  # None: they never answer a request
    every_s: float | None
    grace_s: float | None  # None: a job's default
    restart_s: float


class TraceOptions(Struct, frozen=True):
    columns: dict[str, str]  # the headings that flags gave, by role
    cell_format: CellFormat
    saving: SavingHabit
    skip_bad_rows: bool


class Trace(Struct, frozen=True):
    scenario: Scenario
    warnings: list[str]


class _TraceJob(Struct, frozen=True):
    name: str
    tenant: str | None
    priority: int
    gpus: int
    submit: float | datetime
    runs_s: float


def load_trace(path: Path, region: Region, options: TraceOptions) -> Trace:
    """Returns a scenario whose first job arrives at 0, and that lasts long enough to run all jobs in turn."""
    skipped: list[InputError] = []
    with errors_in(path):
        table = read_table(read_text(path), options.columns)
        rows = list(_read_rows(table, region, options, skipped))
        if not rows:
            raise skipped[0] if skipped else InputError("has a header, but no jobs")
    if "tenant" in table.columns and not _has_tenants(region):
        tenants = tuple(Tenant(name) for name in sorted({row.tenant or DEFAULT_TENANT for row in rows}))
        region = replace(region, config=replace(region.config, tenants=tenants))
    first_s = min(_seconds(row.submit) for row in rows)
    saving, grace_s = options.saving, options.saving.grace_s
    jobs = tuple(
        ScenarioJob(
            JobSpec(name, row.gpus, tenant=row.tenant, priority=row.priority, checkpoint_grace_s=grace_s),
            at_s=round(_seconds(row.submit) - first_s, 6),
            runs_s=row.runs_s,
            checkpoint_s=saving.checkpoint_s,
            checkpoint_every_s=saving.every_s,
            restart_s=saving.restart_s,
        )
        for name, row in zip(_distinct_names(rows), rows, strict=True)
    )
    # Doubled, to leave time for stops.
    stop_s = (saving.checkpoint_s or 0) + saving.restart_s
    until_s = max(job.at_s for job in jobs) + 2 * sum(row.runs_s + stop_s for row in rows)
    return Trace(Scenario(region, until_s, jobs), list(_warnings(rows, skipped, options.cell_format)))


def _warnings(
    rows: Sequence[_TraceJob], skipped: Sequence[InputError], cell_format: CellFormat
) -> Iterator[str]:
    if skipped:
        total = count(len(skipped) + len(rows), "row")
        yield f"left out {len(skipped):,} of {total}, the first at {skipped[0]}"
    if cell_format.date_format is None and all(
        isinstance(row.submit, float) and int(row.submit / cell_format.unit_s) in _DAYS_2000_TO_2050
        for row in rows
    ):
        yield f"if the times are a spreadsheet's dates, give --date-format {SPREADSHEET_DAYS}"


def _read_rows(
    table: Table, region: Region, options: TraceOptions, skipped: list[InputError]
) -> Iterator[_TraceJob]:
    cell_format = replace(options.cell_format, is_point_decimal=table.separator == ",")
    leaves = set(leaf_paths(region.config.tenants)) if _has_tenants(region) else None
    first: _TraceJob | None = None
    for line, written in table.rows:
        try:
            if _is_slurm_step(cells := table.cells_by_role(written)):
                continue
            row = _RowReader(cells, table, cell_format, leaves).row()
            first = first or row
            if type(row.submit) is not type(first.submit):
                raise InputError(
                    "mixes dates and numbers; write every row's in one way", place=table.place_of("submit")
                )
            yield row
        except InputError as error:
            placed = InputError(error.cause, place=f"line {line}, {error.place}".removesuffix(", "))
            if not options.skip_bad_rows:
                raise placed from None
            skipped.append(placed)


def _is_slurm_step(cells: Mapping[str, str]) -> bool:
    """Returns whether the row is a job step from `sacct`, whose GPUs its job's row already counts."""
    return "cpu=" in cells["gpus"] and _SLURM_STEP.fullmatch(cells.get("name", "")) is not None


class _RowReader(Struct, frozen=True):
    """Parses the cells of one row, which are keyed by role."""

    cells: Mapping[str, str]
    table: Table
    cell_format: CellFormat
    leaves: set[str] | None  # None: any tenant will do

    def row(self) -> _TraceJob:
        return _TraceJob(
            name=self._read("name", _name) if self.cells.get("name") else "job",
            tenant=self._read("tenant", self._tenant) if "tenant" in self.cells else None,
            priority=self._read("priority", self._priority) if self.cells.get("priority") else 0,
            gpus=self._read("gpus", lambda text: _checked(self.cell_format.gpus(text), Count)),
            submit=self._read("submit", self.cell_format.time),
            runs_s=self._read("duration" if "duration" in self.cells else "end", self._runs_s),
        )

    def _read(self, role: str, parse: Callable[[str], T]) -> T:
        try:
            if not self.cells[role]:
                raise InputError("is empty; --skip-bad-rows leaves such jobs out")
            return parse(self.cells[role])
        except InputError as error:
            raise InputError(error.cause, place=error.place or self.table.place_of(role)) from None

    def _priority(self, text: str) -> int:
        return _checked(self.cell_format.whole(text), Priority)

    def _runs_s(self, text: str) -> float:
        if "duration" in self.cells:
            return _checked(self.cell_format.duration_s(text), Amount)
        start, end = self._read("start", self.cell_format.time), self.cell_format.time(text)
        if type(start) is not type(end) or _seconds(end) < _seconds(start):
            raise InputError(f"{quote(text)} does not follow the start, {quote(self.cells['start'])}")
        return _checked(round(_seconds(end) - _seconds(start), 6), Amount)

    def _tenant(self, text: str) -> str:
        if self.leaves is None:
            return _name(text).replace("/", "-")
        if text not in self.leaves:
            raise InputError(describe_unknown("tenant", text, self.leaves))
        return text


def _name(text: str) -> str:
    return _checked(" ".join(text.split()), Name)


def _checked(value: T, type_: object) -> T:
    convert_tree(value, type_)  # type: ignore[arg-type]
    return value


def _seconds(time: float | datetime) -> float:
    return time.timestamp() if isinstance(time, datetime) else time


def _has_tenants(region: Region) -> bool:
    return region.config.tenants != (Tenant(DEFAULT_TENANT),)


def _distinct_names(rows: Sequence[_TraceJob]) -> Iterator[str]:
    """Yields each row's name, with a number added to a name that several rows have."""
    uses = Counter(row.name for row in rows)
    numbers = Counter[str]()
    for row in rows:
        name = row.name
        while uses[name] > 1 or (name != row.name and name in uses):
            numbers[row.name] += 1
            name = f"{row.name}-{numbers[row.name]}"
        yield name
