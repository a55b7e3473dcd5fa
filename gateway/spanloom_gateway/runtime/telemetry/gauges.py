"""The region as Prometheus sees it. Each scrape reads the state, so these figures cannot drift from it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric

from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.node import CLOSED
from spanloom_schemas.api.jobs import JobState
from spanloom_schemas.api.region import RegionView, TenantView

_BYTES_PER_GIGABIT = 10**9 // 8
_LIVE_STATES = [state for state in get_args(JobState) if state != "rejected"]  # only the simulator has those
_POOL_FIELDS = {
    "gpus": "All GPUs.",
    "free_gpus": "GPUs that a job could have now.",
    "unhealthy_gpus": "GPUs that are not healthy.",
    "islands": "NVLink or xGMI islands.",
    "whole_islands": "Islands whose GPUs are all free and healthy.",
}
_TENANT_FIELDS = {
    "used": "What the tenant and its children hold.",
    "floor": "The floor in force.",
    "ceiling": "The ceiling.",
    "borrowed": "What is used above the floor.",
}

_Labels = tuple[str, ...]


def region_gauges(state: RegionState) -> Iterator[Metric]:
    """They name no tenant and no job, because anyone may read them."""
    region = region_view(state)
    jobs = {(name,): region.jobs.get(name, 0) for name in _LIVE_STATES}
    yield _gauge("jobs", "Jobs, by state.", ["state"], jobs.items())
    ready = {(cluster.name,): cluster.state == "ready" for cluster in region.clusters}
    yield _gauge("cluster_ready", "1 if it takes new work.", ["cluster"], ready.items())
    yield from _pools(state, region)
    yield from _spine(region)


def tenant_gauges(state: RegionState) -> Iterator[Metric]:
    tenants = list(_flattened(tenant_tree(state).tenants))
    for field, meaning in _TENANT_FIELDS.items():
        amounts = (
            ((tenant.path, resource), amount)
            for tenant in tenants
            for resource, amount in getattr(tenant, field).items()
        )
        yield _gauge(f"tenant_{field}", meaning, ["tenant", "resource"], amounts)
    shares = (((tenant.path,), tenant.share) for tenant in tenants)
    yield _gauge("tenant_share_ratio", "Its share of its dominant resource.", ["tenant"], shares)
    waiting = (((tenant.path,), tenant.waiting_jobs) for tenant in tenants)
    yield _gauge("tenant_waiting_jobs", "Its waiting jobs, and its children's.", ["tenant"], waiting)


def _pools(state: RegionState, region: RegionView) -> Iterator[Metric]:
    labels = ["cluster", "model"]
    pools = {(each.name, pool.model): pool for each in region.clusters for pool in each.pools if pool.gpus}
    for field, meaning in _POOL_FIELDS.items():
        yield _gauge(field, meaning, labels, ((key, getattr(pool, field)) for key, pool in pools.items()))
    used, scattered = _count_gpus(state)
    yield _gauge("used_gpus", "GPUs that jobs hold.", labels, ((key, used[key]) for key in pools))
    meaning = "Free GPUs on nodes that are not wholly free."
    yield _gauge("scattered_gpus", meaning, labels, ((key, scattered[key]) for key in pools))
    largest = (
        ((*key, level), gpus) for key, pool in pools.items() for level, gpus in pool.largest_job.items()
    )
    yield _gauge("largest_job_gpus", "The most that could start in one domain.", [*labels, "level"], largest)


def _count_gpus(state: RegionState) -> tuple[Mapping[_Labels, int], Mapping[_Labels, int]]:
    """From the nodes, since the bookings count a GPU twice while a claim waits for it."""
    used, scattered = Counter[_Labels](), Counter[_Labels]()
    for name, cluster in state.clusters.items():
        holdings = Counter(
            (node.type, node.held | node.unknown) for leaf in cluster.leaves for node in leaf.nodes
        )
        for (kind, held), count in holdings.items():
            used[name, kind.profile.model] += held.bit_count() * count
        for leaf in cluster.leaves:
            for (kind, free, _, _, _, condition, _), nodes in leaf.nodes_by_availability.items():
                if free != kind.all_gpus and condition != CLOSED:
                    scattered[name, kind.profile.model] += free.bit_count() * nodes.bit_count()
    return used, scattered


def _spine(region: RegionView) -> Iterator[Metric]:
    for name, field, meaning in (
        ("capacity", "gbps", "What the link can carry for Spanloom now, in each direction."),
        ("reserved", "reserved_gbps", "What runs hold on the link."),
    ):
        rates = ((link.between, getattr(link, field) * _BYTES_PER_GIGABIT) for link in region.spine)
        yield _gauge(f"spine_{name}_bytes_per_second", meaning, ["cluster", "peer"], rates)


def _flattened(tenants: list[TenantView]) -> Iterator[TenantView]:
    for tenant in tenants:
        yield tenant
        yield from _flattened(tenant.children)


def _gauge(name: str, meaning: str, labels: list[str], samples: Iterable[tuple[_Labels, float]]) -> Metric:
    family = GaugeMetricFamily(f"spanloom_{name}", meaning, labels=labels)
    for values, amount in samples:
        family.add_metric(values, amount)
    return family
