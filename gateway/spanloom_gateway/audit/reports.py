"""The reports of `spanloom audit`: the state at a point, and a GPU's allocations."""

import itertools
from collections.abc import Iterable

from msgspec import Struct

from spanloom_gateway.core.queries.calendar import calendar_view
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_gateway.core.state.job import Attempt, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.fold.replay import Replay, read_whole_log, until_time
from spanloom_schemas.api.calendar import CalendarEntry
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.api.region import RegionView, TenantView
from spanloom_schemas.api.timeline import Ending, ending_of
from spanloom_schemas.errors import InputError, count, describe_unknown, join_words, quote
from spanloom_schemas.log.decisions import ClaimCleared, GangPlaced
from spanloom_schemas.log.gang import EndedBy


class AuditState(Struct, frozen=True):
    """The region as of one record of the log."""

    sequence: int  # the last that was applied
    hash: str
    jobs: list[JobRecord]
    region: RegionView | None  # None before the region is configured
    tenants: list[TenantView]
    set_aside: list[int]  # the sequences of the latest malformed observations
    calendar: list[CalendarEntry]


def state_at(
    lines: Iterable[bytes], *, sequence: int | None = None, time_s: float | None = None
) -> AuditState:
    """Returns the state at a sequence, a Unix time, or else the end. Checks hashes up to that point."""
    entries = read_whole_log(lines)
    selected = entries if time_s is None else until_time(entries, time_s)
    replay = Replay(itertools.islice(selected, sequence), None)
    replay.finish()
    fold, state = replay.fold, replay.state
    if sequence is not None and fold.sequence < sequence and time_s is None:
        raise InputError(f"the export ends at record {fold.sequence}, before record {sequence}")
    return AuditState(
        sequence=fold.sequence,
        hash=fold.chain.head.hash,
        jobs=job_page(state, limit=len(state.jobs)).jobs if state.jobs else [],
        region=region_view(state) if state.config.name else None,
        tenants=tenant_tree(state).tenants if state.config.name else [],
        set_aside=list(fold.set_aside.latest),
        calendar=calendar_view(state, state.now_s).entries,
    )


class GpuAllocation(Struct):
    """One attempt's use of a GPU, from the request to hold it until the log shows it free."""

    cluster: str
    job: str
    name: str
    tenant: str
    submitted_by: str
    attempt: int
    from_sequence: int
    from_s: float
    to_sequence: int | None = None  # None: to the end of the log
    to_s: float | None = None  # the time of the next decision, since only those carry the gateway's clock
    ran: bool = False
    ended_by: EndedBy | None = None
    slice: str | None = None  # the id of the slice that it ran in, which holds the GPU too
    ending: Ending | None = None  # `ended_by`, with a suspension told apart from a cancel

    def covers(self, sequence: int | None, time_s: float | None) -> bool:
        if sequence is not None:
            return self.from_sequence <= sequence and (
                self.to_sequence is None or sequence < self.to_sequence
            )
        return time_s is None or (self.from_s <= time_s and (self.to_s is None or time_s < self.to_s))


def gpu_allocations(lines: Iterable[bytes], node: str, gpu: int, cluster: str | None) -> list[GpuAllocation]:
    """Returns every allocation of one GPU in the log, oldest first."""
    replay = Replay(read_whole_log(lines))
    state, allocations = replay.state, []
    watched: list[tuple[GpuAllocation, Attempt]] = []
    for event in replay.applied():
        if isinstance(event, GangPlaced | ClaimCleared):
            attempt = state.attempts.get(event.attempt)
            if attempt and attempt.phase is Phase.HOLDING:
                for home in _clusters_with(attempt, node, gpu):
                    allocations.append(_new_allocation(attempt, home, replay.fold.sequence, event.at_s))
                    watched.append((allocations[-1], attempt))
        for allocation, attempt in watched:
            _advance(allocation, attempt, replay.fold.sequence, getattr(event, "at_s", None))
        watched = [(held, by) for held, by in watched if held.to_s is None or by.id in state.attempts]
    for allocation, _ in watched:
        if allocation.to_sequence is not None and allocation.to_s is None:  # no decision follows
            allocation.to_s = state.now_s
    home = _find_gpu(state, node, gpu, cluster, {allocation.cluster for allocation in allocations})
    return [allocation for allocation in allocations if allocation.cluster == home]


def _clusters_with(attempt: Attempt, node: str, gpu: int) -> list[str]:
    return [
        cluster
        for cluster, holds in attempt.footprint.nodes.items()
        if any(held_node.name == node and gpus >> gpu & 1 for held_node, gpus in holds)
    ]


def _new_allocation(attempt: Attempt, cluster: str, sequence: int, at_s: float) -> GpuAllocation:
    job = attempt.job
    actor = job.submission.actor
    slice_id = job.membership.slice.id if job.membership.slice else None
    return GpuAllocation(
        cluster, job.id, job.spec.name, job.tenant, actor, attempt.id.number, sequence, at_s, slice=slice_id
    )


def _advance(allocation: GpuAllocation, attempt: Attempt, sequence: int, decided_s: float | None) -> None:
    if attempt.run is not None:
        allocation.ran, allocation.ended_by = True, attempt.run.ended_by
        allocation.ending = attempt.run.ended_by and ending_of(attempt.run.ended_by, attempt.run.reason)
    if allocation.cluster not in attempt.footprint.nodes:
        allocation.to_sequence = allocation.to_sequence or sequence
        allocation.to_s = decided_s if allocation.to_s is None else allocation.to_s


def _find_gpu(state: RegionState, node: str, gpu: int, cluster: str | None, held_in: set[str]) -> str:
    """Returns the GPU's cluster. Raises InputError, so that a typo does not look like an unused GPU."""
    if cluster is not None and cluster not in state.clusters:
        raise InputError(describe_unknown("cluster", cluster, state.clusters))
    searched = [found for name, found in state.clusters.items() if cluster in (None, name)]
    homes = {found.name: found.nodes[node].type.gpus for found in searched if node in found.nodes}
    if not homes:
        raise InputError(describe_unknown("node", node, [name for found in searched for name in found.nodes]))
    if len(homes) > 1:
        raise InputError(f"{join_words(map(quote, homes), 'and')} each have a node {node}; add --cluster")
    home, gpus = homes.popitem()
    if gpu >= gpus and home not in held_in:
        raise InputError(f"{node} has {count(gpus, 'GPU')}, numbered from 0, so none is {gpu}")
    return home
