"""The region's queue, in the order in which its jobs are expected to get their turns."""

from itertools import chain, islice

from spanloom_gateway.core import effort
from spanloom_gateway.core.queries.console import summary_of
from spanloom_gateway.core.queries.forecast.turns import Shares, holders, line_of
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.console import QueueView
from spanloom_schemas.values import to_milli

_BUCKETS_PER_STEP = 128  # that a job's place in line is counted over


def queue_view(state: RegionState, reader: Reader, limit: int) -> QueueView:
    """Returns the reader's first jobs. Nothing in it counts the waiting jobs of other tenants."""
    leaves = [leaf for leaf in state.queue.by_leaf if reader.sees(leaf.path)]
    first = dict.fromkeys(job for job in holders(state) if reader.sees(job.tenant))
    shares, reasons, rows = Shares(state), Reasons(state), []
    rest = shares.in_turn({leaf: line_of(state.queue, leaf) for leaf in leaves})
    for job in islice(chain(first, (job for job in rest if job not in first)), limit):
        effort.spend(1 + len(state.queue.by_leaf[state.accounts[job.tenant]]) // _BUCKETS_PER_STEP)
        shares.charge(job, {"gpus": to_milli(job.sizes[0])})
        rows.append(summary_of(state, job, reader, reasons))
    return QueueView(rows, sum(len(bucket.jobs) for leaf in leaves for bucket in state.queue.by_leaf[leaf]))
