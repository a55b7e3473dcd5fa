"""Words and tables for where GPU time went, and for what a stop would cost."""

from collections.abc import Collection, Iterator, Mapping

from spanloom.cli.output import echo, number, print_table
from spanloom_schemas.api.gpu_time import GpuTime, GpuTimeReport, StopCost
from spanloom_schemas.log.gpu_time import Cause

_LEAST_HOURS = 0.1
_LEAST_IDLE_S = 1  # even a start that comes at once takes a moment, which thousands of GPUs multiply
COST_HEADINGS = ("GPU-HOURS REDONE", "SAVING AND RESTARTING")
_HEADINGS = ("GPU-HOURS OF", "GOODPUT", "KEPT", "REDONE", "SAVING AND RESTARTING", "IDLE WHILE JOBS WAIT")


def show_gpu_time(report: GpuTimeReport) -> None:
    """Prints a row for the total, and one for each tenant that has had or waited for GPUs."""
    if report.total.goodput is None:
        return
    tenants = [(path, time) for path, time in report.tenants.items() if time.goodput is not None]
    rows = (
        (name, f"{time.goodput:.1%}", time.kept, time.redone, time.overhead, time.idle_while_jobs_wait)
        for name, time in (("(all)", report.total), *(tenants if len(tenants) > 1 else ()))
    )
    echo("")
    print_table(_HEADINGS, rows)
    echo(*_describe_losses(report.total))


def describe_gpu_time(time: GpuTime, gpus: int) -> list[str]:
    """Words one job's account. A job that has only just begun has nothing to tell."""
    spent = time.kept + time.redone + time.overhead + time.idle_while_jobs_wait + time.unused_in_slices
    if spent < _LEAST_HOURS:
        return []
    unsaved = f", of which {number(time.unsaved)} since its last checkpoint or start" if time.unsaved else ""
    lines = [f"GPU-hours kept: {number(time.kept)}{unsaved}.", *_describe_losses(time)]
    if round(time.idle_while_jobs_wait, 2) and time.idle_while_jobs_wait * 3600 >= gpus * _LEAST_IDLE_S:
        lines.append(f"GPU-hours idle while it was queued or starting: {number(time.idle_while_jobs_wait)}.")
    return lines


def _describe_losses(time: GpuTime) -> Iterator[str]:
    if time.redone:
        yield f"GPU-hours redone: {_by_cause(time.redone_by)}."
    if time.unreported:
        part = "That is" if time.unreported == time.redone else f"Of those, {number(time.unreported)} are"
        yield f"{part} an upper bound: a job that reports no checkpoints may have saved unseen."
    if time.overhead:
        yield f"GPU-hours of saving and restarting: {_by_cause(time.overhead_by)}."
    if time.slowed:
        yield f"GPU-hours lost to slow and shared links: {number(time.slowed)}."
    if time.unused_in_slices:
        yield f"GPU-hours in slices with no job on them: {number(time.unused_in_slices)}."


def _by_cause(losses: Mapping[Cause, float]) -> str:
    return ", ".join(f"{number(hours)} for {cause.replace('_', ' ')}s" for cause, hours in losses.items())


def cost_cells(cost: StopCost) -> tuple[str, str]:
    return f"{'at most ' * cost.is_upper_bound}{number(cost.redone)}", number(cost.overhead)


def describe_costs(costs: Collection[StopCost]) -> list[str]:
    redone, overhead = sum(cost.redone for cost in costs), sum(cost.overhead for cost in costs)
    is_upper_bound = any(cost.is_upper_bound for cost in costs)
    lines = [
        f"These stops cost {'at most ' * is_upper_bound}{number(redone)} GPU-hours of unsaved work, "
        f"and about {number(overhead)} in saving and restarting."
    ]
    return lines + ["A job that reports no checkpoints may have saved unseen."] * is_upper_bound
