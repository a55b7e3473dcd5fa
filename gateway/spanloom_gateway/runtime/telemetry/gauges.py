"""Prometheus gauges of the region and its tenants, computed from the state at each scrape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric

from spanloom_gateway.core.queries.health import offenders
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_gateway.core.queries.visibility import AUDITOR
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.node import CLOSED
from spanloom_gateway.runtime.telemetry.gpu_time import region_gpu_time, tenant_gpu_time
from spanloom_schemas.api.jobs import JobState
from spanloom_schemas.api.region import RegionView, TenantView

_BYTES_PER_GIGABIT = 10**9 // 8
_LIVE_STATES = [state for state in get_args(JobState) if state != "rejected"]  # only the simulator has those
_POOL_FIELDS = {
    "gpus": "All GPUs.",
    "free_gpus": "GPUs that a job could have now.",
    "unhealthy_gpus": "GPUs that are faulty or throttled.",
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
    """Yields the gauges of jobs, pools and links. Anyone may read them, so they name no tenant."""
    region = region_view(state)
    jobs = {(name,): region.jobs.get(name, 0) for name in _LIVE_STATES}
    yield _gauge("jobs", "Jobs, by state.", ["state"], jobs.items())
    ready = {(cluster.name,): cluster.state == "ready" for cluster in region.clusters}
    yield _gauge("cluster_ready", "1 if it takes new work.", ["cluster"], ready.items())
    judged = Counter[_Labels]((view.cluster, view.standing) for view in offenders(state, AUDITOR))
    nodes = ((key, judged[key]) for key in product(state.config.clusters, ("suspect", "closed")))
    yield _gauge("offending_nodes", "Nodes on which jobs keep failing.", ["cluster", "standing"], nodes)
    yield from _pool_gauges(state, region)
    yield from _load_gauges(region)
    yield from _spine_gauges(region)
    yield from region_gpu_time(state)


def tenant_gauges(state: RegionState) -> Iterator[Metric]:
    tenants = list(_flattened(tenant_tree(state).tenants))
    for field, help_text in _TENANT_FIELDS.items():
        amounts = (
            ((tenant.path, resource), amount)
            for tenant in tenants
            for resource, amount in getattr(tenant, field).items()
        )
        yield _gauge(f"tenant_{field}", help_text, ["tenant", "resource"], amounts)
    shares = (((tenant.path,), tenant.share) for tenant in tenants)
    yield _gauge("tenant_share_ratio", "Its share of its dominant resource.", ["tenant"], shares)
    waiting = (((tenant.path,), tenant.waiting_jobs) for tenant in tenants)
    yield _gauge("tenant_waiting_jobs", "Its waiting jobs, and its children's.", ["tenant"], waiting)
    yield from tenant_gpu_time(state)


def _pool_gauges(state: RegionState, region: RegionView) -> Iterator[Metric]:
    labels = ["cluster", "model"]
    pools = {
        (cluster.name, pool.model): pool for cluster in region.clusters for pool in cluster.pools if pool.gpus
    }
    for field, help_text in _POOL_FIELDS.items():
        yield _gauge(field, help_text, labels, ((key, getattr(pool, field)) for key, pool in pools.items()))
    used, scattered = _count_gpus(state)
    yield _gauge("used_gpus", "GPUs held, busy or not.", labels, ((key, used[key]) for key in pools))
    help_text = "Free GPUs on nodes that are not wholly free."
    yield _gauge("scattered_gpus", help_text, labels, ((key, scattered[key]) for key in pools))
    largest = (
        ((*key, level), gpus) for key, pool in pools.items() for level, gpus in pool.largest_job.items()
    )
    yield _gauge("largest_job_gpus", "The most that could start in one domain.", [*labels, "level"], largest)


def _count_gpus(state: RegionState) -> tuple[Mapping[_Labels, int], Mapping[_Labels, int]]:
    """Returns used and scattered GPUs by pool, from the nodes: bookings count a claimed GPU twice."""
    used, scattered = Counter[_Labels](), Counter[_Labels]()
    for name, cluster in state.clusters.items():
        holdings = Counter(
            (node.type, node.held | node.unknown) for leaf in cluster.leaves for node in leaf.nodes
        )
        for (node_type, held), count in holdings.items():
            used[name, node_type.profile.model] += held.bit_count() * count
        for leaf in cluster.leaves:
            for (node_type, free, _, _, _, condition, _), nodes in leaf.nodes_by_availability.items():
                if free != node_type.all_gpus and condition != CLOSED:
                    scattered[name, node_type.profile.model] += free.bit_count() * nodes.bit_count()
    return used, scattered


def _load_gauges(region: RegionView) -> Iterator[Metric]:
    levels = {
        (cluster.name, level.kind, level.level): level
        for cluster in region.clusters
        for level in (cluster.network.levels if cluster.network else ())
    }
    for field, help_text in (
        ("max_load", "The modelled load on the level's busiest link; 1 is always busy."),
        ("mean_load", "The mean modelled load on the level's links."),
    ):
        loads = ((key, getattr(level, field)) for key, level in levels.items())
        yield _gauge(f"link_{field}_ratio", help_text, ["cluster", "kind", "level"], loads)


def _spine_gauges(region: RegionView) -> Iterator[Metric]:
    for name, field, help_text in (
        ("capacity", "gbps", "What the link can carry for Spanloom now, in each direction."),
        ("reserved", "reserved_gbps", "What runs have reserved on the link."),
        ("outside", "outside_gbps", "Reported traffic from outside Spanloom."),
    ):
        rates = ((link.between, getattr(link, field) * _BYTES_PER_GIGABIT) for link in region.spine)
        yield _gauge(f"spine_{name}_bytes_per_second", help_text, ["cluster", "peer"], rates)
    sent = (
        (ends, gbps * _BYTES_PER_GIGABIT)
        for link in region.spine
        for ends, gbps in zip((link.between, link.between[::-1]), link.load_gbps, strict=True)
    )
    help_text = "What runs are modelled to send from the cluster to its peer."
    yield _gauge("spine_modelled_bytes_per_second", help_text, ["cluster", "peer"], sent)


def _flattened(tenants: list[TenantView]) -> Iterator[TenantView]:
    for tenant in tenants:
        yield tenant
        yield from _flattened(tenant.children)


def _gauge(name: str, help_text: str, labels: list[str], samples: Iterable[tuple[_Labels, float]]) -> Metric:
    family = GaugeMetricFamily(f"spanloom_{name}", help_text, labels=labels)
    for values, amount in samples:
        family.add_metric(values, amount)
    return family
