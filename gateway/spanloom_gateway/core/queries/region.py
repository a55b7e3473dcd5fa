"""The clusters and the spine, as the API gives them."""

from collections import Counter

from spanloom_gateway.core.queries.capacity import count_islands, largest_jobs
from spanloom_gateway.core.queries.fabric import fabric_view
from spanloom_gateway.core.queries.jobs import count_jobs
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import CLOSED, THROTTLED
from spanloom_schemas.api.region import ClusterView, LinkView, PoolView, RegionView
from spanloom_schemas.values import from_milli


def region_view(state: RegionState) -> RegionView:
    clusters = [
        ClusterView(
            name,
            "silent" if name in state.silent else "ready",
            cluster.inventory.levels,
            _pools(cluster, name in state.silent),
        )
        if (cluster := state.clusters.get(name))
        else ClusterView(name, "unreported", (), [])
        for name in state.config.clusters
    ]
    spine = [
        LinkView(between, from_milli(link.joined_mbps), from_milli(link.reserved_mbps), link.latency_us)
        for between, link in sorted(state.federation.spine.links.items())
        if (link.reserved_mbps if link.switch else link.built_mbps)
        and set(between) <= set(state.config.clusters)
    ]
    return RegionView(state.config.name, clusters, spine, count_jobs(state), fabric=fabric_view(state))


def _pools(cluster: Cluster, is_silent: bool) -> list[PoolView]:
    free, unhealthy = Counter[str](), Counter[str]()
    for leaf in cluster.leaves:
        for (kind, gpus, _, _, _, condition, _), nodes in leaf.nodes_by_availability.items():
            if condition != CLOSED:
                free[kind.profile.model] += gpus.bit_count() * nodes.bit_count()
    for node in cluster.degraded_nodes:
        if node.leaf is not None:
            whole = node.condition == CLOSED or (node.condition == THROTTLED and not node.throttled)
            unhealthy[node.type.profile.model] += (
                node.type.gpus if whole else (node.faulty | node.throttled).bit_count()
            )
    pools = []
    for model in sorted({kind.profile.model for kind in cluster.types}):
        kinds = {kind: count for kind, count in cluster.types.items() if kind.profile.model == model}
        gpus = sum(kind.gpus * count for kind, count in kinds.items())
        vendor = next(iter(kinds)).profile.vendor
        counts = (sum(kinds.values()), gpus, free[model], unhealthy[model], *count_islands(cluster, model))
        largest = {level: 0 if is_silent else gpus for level, gpus in largest_jobs(cluster, model).items()}
        pools.append(PoolView(model, vendor, *counts, largest))
    return pools
