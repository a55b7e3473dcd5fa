"""Prometheus metrics of where GPU time went. They follow from the log, so every gateway has the same.

They are as of the last decision. Read at the time of a scrape, a counter could fall when the next one came.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from spanloom_gateway.core.queries.gpu_time import accounts_by_tenant, summed
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.gpu_time import Cause, TimeAccount

_ByLabels = Mapping[tuple[str, ...], Iterable[TimeAccount]]


def region_gpu_time(state: RegionState) -> Iterator[Metric]:
    return _families(state, "spanloom", [], {(): state.ledger.tenants.values()})


def tenant_gpu_time(state: RegionState) -> Iterator[Metric]:
    accounts: _ByLabels = {(path,): own for path, own in accounts_by_tenant(state).items()}
    return _families(state, "spanloom_tenant", ["tenant"], accounts)


def _families(state: RegionState, prefix: str, labels: list[str], accounts: _ByLabels) -> Iterator[Metric]:
    spent = CounterMetricFamily(f"{prefix}_gpu_seconds", "GPU time, by outcome.", labels=[*labels, "outcome"])
    lost = CounterMetricFamily(
        f"{prefix}_lost_gpu_seconds", "`redone` and `overhead` together, by cause.", labels=[*labels, "cause"]
    )
    unreported = CounterMetricFamily(
        f"{prefix}_unreported_gpu_seconds", "The part of `redone` that is only an upper bound.", labels=labels
    )
    unsaved = GaugeMetricFamily(
        f"{prefix}_unsaved_gpu_seconds", "Work that running jobs have yet to save.", labels=labels
    )
    for key, own in accounts.items():
        total = summed(state.ledger, own)
        redone, overhead = sum(total.redone.values()), sum(total.overhead.values())
        for outcome, amount in (
            ("kept", total.saved + total.served),
            ("redone", redone),
            ("overhead", overhead),
            ("idle_while_jobs_wait", total.idle),
            ("unused_in_slices", total.unused),
        ):
            spent.add_metric([*key, outcome], amount)
        for cause in get_args(Cause):  # a series that first appears above 0 shows no increase
            lost.add_metric([*key, cause], total.redone.get(cause, 0) + total.overhead.get(cause, 0))
        unreported.add_metric(key, total.unreported)
        unsaved.add_metric(key, max(total.worked - total.saved - redone - overhead, 0))
    yield from (spent, lost, unreported, unsaved)
