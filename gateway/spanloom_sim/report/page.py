"""Builds the report's HTML: headline figures, plots and a table of tenants."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from statistics import fmean

from msgspec import UNSET

from spanloom_schemas.api.gpu_time import GpuTime, GpuTimeReport
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.api.simulation import SimulationResult
from spanloom_schemas.errors import count
from spanloom_schemas.spec.scenario import Scenario
from spanloom_sim.measures import preemptions, timing, waits_s
from spanloom_sim.report.plots import Line, plot, time_unit
from spanloom_sim.report.series import Series, series_of

_MAX_TENANTS_PLOTTED = 8
_BLUE, _GREEN, _AMBER, _PINK, _GREY = 0, 1, 2, 3, _MAX_TENANTS_PLOTTED

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title} · Spanloom simulation</title>
<style>{style}</style>
<h1>{title}</h1>
<p>{subtitle}</p>
<section class="figures">{figures}</section>
{sections}
</html>
"""


def report_page(title: str, scenario: Scenario, outcome: SimulationResult) -> str:
    series, summary = series_of(scenario, outcome.jobs), outcome.summary
    states = ", ".join(f"{jobs:,} {state}" for state, jobs in summary.jobs.items()) or "none"
    figures = {
        "of GPUs held": f"{fmean(series.held) / (series.gpus or 1):.1%}",
        "goodput": _goodput(summary.gpu_time.total),
        "median wait": _duration(summary.wait_s.p50),
        "99th percentile wait": _duration(summary.wait_s.p99),
        "preemptions": f"{preemptions(outcome.jobs):,}",
    }
    if summary.speed is not UNSET:
        figures["mean modelled speed"] = f"{summary.speed:.1%}"
    region = f"Region {scenario.region.config.name}, {count(series.gpus, 'GPU')}"
    return _PAGE.format(
        title=escape(title),
        style=(files("spanloom_sim.report") / "style.css").read_text(),
        subtitle=f"{region}, simulated for {_duration(series.end_s)}. Jobs: {states}.",
        figures="".join(f"<p><b>{value}</b>{label}</p>" for label, value in figures.items()),
        sections="\n".join(
            f"<section><h2>{heading}</h2><p>{note}</p>{body}</section>"
            for heading, note, body in (*_sections(series, outcome.jobs), *_gpu_time(summary.gpu_time))
        ),
    )


def _sections(series: Series, records: Sequence[JobRecord]) -> Iterator[tuple[str, str, str]]:
    """Yields the heading, the caption and the HTML of each section."""
    end_s = series.end_s
    use = [Line("Held", _percent(series.held, series.gpus), _BLUE)]
    note = "The share of the region's GPUs that jobs hold."
    yield "Use", note, plot("Use", use, end_s, "%", "stacked", 100)
    queue = [Line("GPUs asked for", series.waiting, _AMBER)]
    yield "Queue", "The GPUs that waiting jobs ask for.", plot("Queue", queue, end_s, "", "stacked", 5)
    unit, length_s = time_unit(max(filter(None, series.longest_wait_s), default=0))
    waits = [
        Line("Longest", [wait_s and wait_s / length_s for wait_s in series.longest_wait_s], _PINK),
        Line("Median", [wait_s and wait_s / length_s for wait_s in series.median_wait_s], _BLUE),
    ]
    note = "Until a job's first run, by when it was submitted. Jobs that never ran are left out."
    yield "Waits", note, plot("Waits", waits, end_s, f" {unit}", "dots")
    stranded = [Line("Idle GPUs on partly held nodes", _percent(series.fragmentation, 1), _GREEN)]
    note = "The share of the idle GPUs that a job of whole nodes cannot use. Faulty GPUs count as idle."
    yield "Fragmentation", note, plot("Fragmentation", stranded, end_s, "%", "stacked", 5)
    note = "The share of the region's GPUs that each tenant holds."
    shares = plot("Shares", _shares(series), end_s, "%", "stacked", 100)
    yield "Shares", note, shares + _tenant_table(series, records)


def _shares(series: Series) -> list[Line]:
    by_use = sorted(series.held_by_tenant.items(), key=lambda item: -sum(item[1]))
    lines = [
        Line(tenant, _percent(held, series.gpus), colour)
        for colour, (tenant, held) in enumerate(by_use[:_MAX_TENANTS_PLOTTED])
    ]
    if rest := [held for _, held in by_use[_MAX_TENANTS_PLOTTED:]]:
        together = [sum(column) for column in zip(*rest, strict=True)]
        lines.append(Line(f"{len(rest):,} more", _percent(together, series.gpus), _GREY))
    return lines


def _tenant_table(series: Series, records: Sequence[JobRecord]) -> str:
    by_tenant = defaultdict(list)
    for record in records:
        by_tenant[record.tenant].append(record)
    headings = ("Tenant", "Jobs", "Ran", "GPU hours", "Median wait", "99th percentile", "Preemptions")
    rows = []
    for tenant, jobs in sorted(by_tenant.items()):
        wait = timing(waits_s(jobs))
        gpu_hours = fmean(series.held_by_tenant.get(tenant, [0])) * series.end_s / 3600
        waits = [_duration(wait_s) if wait.count else "" for wait_s in (wait.p50, wait.p99)]
        cells = (
            tenant,
            f"{len(jobs):,}",
            f"{wait.count:,}",
            f"{gpu_hours:,.1f}",
            *waits,
            f"{preemptions(jobs):,}",
        )
        rows.append(cells)
    return _table(headings, rows)


def _gpu_time(report: GpuTimeReport) -> Iterator[tuple[str, str, str]]:
    headings = ["Tenant", "Goodput", "Kept", "Redone", "Saving and restarting", "Idle while jobs wait"]
    if report.total.slowed is not UNSET:
        headings.append("Slowed by links")
    rows = (
        (
            name,
            _goodput(time),
            *_hours(time.kept, time.redone, time.overhead, time.idle_while_jobs_wait),
            *_slowed(time),
        )
        for name, time in (("All tenants", report.total), *report.tenants.items())
    )
    note = "Where the GPU hours went. Goodput is the share of them all that became work which was kept."
    yield "Goodput", note, _table(headings, rows)
    redone, overhead = report.total.redone_by, report.total.overhead_by
    if causes := redone | overhead:
        losses = ((cause, *_hours(redone.get(cause, 0), overhead.get(cause, 0))) for cause in causes)
        note = "The GPU hours that stops cost, by what caused them."
        yield "Losses", note, _table(("Cause", "Redone", "Saving and restarting"), losses)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(f"<th>{heading}" for heading in headings)]
    lines += ("".join(f"<td>{escape(cell)}" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{line}' for line in lines)}</table>"


def _slowed(time: GpuTime) -> list[str]:
    return [] if time.slowed is UNSET else _hours(time.slowed)


def _goodput(time: GpuTime) -> str:
    return "-" if time.goodput is None else f"{time.goodput:.1%}"


def _hours(*amounts: float) -> list[str]:
    return [f"{amount:,.1f}" for amount in amounts]


def _percent(values: Sequence[float | None], whole: float) -> list[float | None]:
    return [value and 100 * value / whole for value in values]


def _duration(seconds: float) -> str:
    unit, length_s = time_unit(seconds)
    return f"{round(seconds / length_s, 1):,g} {unit}"
