"""The hardware as the API shows it: the clusters and their free capacity, the spine, switches and drains."""

from collections import Counter

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.closures import closed_nodes
from spanloom_gateway.core.queries.health import lost_mbps
from spanloom_gateway.core.queries.jobs import count_jobs
from spanloom_gateway.core.queries.link_load import network_view
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import CLOSED, OPEN, SUSPECT, NodeType
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.api.region import (
    CircuitView,
    ClusterView,
    DrainView,
    FabricView,
    JobOnDrained,
    LinkView,
    PoolView,
    RegionView,
    SwitchView,
)
from spanloom_schemas.errors import describe_unknown
from spanloom_schemas.log.reasons import FabricFailure
from spanloom_schemas.spec.region import Switch
from spanloom_schemas.values import from_milli


def region_view(state: RegionState, reader: Reader = AUDITOR) -> RegionView:
    state.federation.load.refresh()
    clusters = [
        ClusterView(
            name,
            "silent" if name in state.silent else "ready",
            cluster.inventory.levels,
            _pools(cluster, name in state.silent),
            tuple(closed_nodes(state, name)),
            network_view(state.federation, cluster),
        )
        if (cluster := state.clusters.get(name))
        else ClusterView(name, "unreported", (), [])
        for name in state.config.clusters
    ]
    spine = [
        _link_view(link)
        for between, link in sorted(state.federation.spine.links.items())
        if (link.reserved_mbps if link.switch else link.built_mbps)
        and set(between) <= set(state.config.clusters)
    ]
    return RegionView(
        state.config.name, clusters, spine, count_jobs(state), fabric=_fabric_view(state, reader)
    )


def _link_view(link: Link) -> LinkView:
    one, other = link.between
    return LinkView(
        link.between,
        from_milli(link.joined_mbps),
        from_milli(link.reserved_mbps),
        link.latency_us,
        (from_milli(link.load_mbps[one]), from_milli(link.load_mbps[other])),
        from_milli(link.outside_mbps),
        from_milli(lost_mbps(link)),
    )


def _pools(cluster: Cluster, is_silent: bool) -> list[PoolView]:
    free, unhealthy, closed = Counter[str](), Counter[str](), Counter[str]()
    for leaf in cluster.leaves:
        for (kind, gpus, _, _, _, condition, _), nodes in leaf.nodes_by_availability.items():
            if condition != CLOSED:
                free[kind.profile.model] += gpus.bit_count() * nodes.bit_count()
    for node in cluster.degraded_nodes:
        if node.leaf is not None:
            gpus = max((node.faulty | node.throttled).bit_count(), node.missing)
            gpus = gpus if node.health == "healthy" else node.type.gpus
            unhealthy[node.type.profile.model] += gpus
            closed[node.type.profile.model] += node.type.gpus - gpus if node.condition == CLOSED else 0
    pools = []
    for model in sorted({kind.profile.model for kind in cluster.types}):
        kinds = {kind: count for kind, count in cluster.types.items() if kind.profile.model == model}
        gpus = sum(kind.gpus * count for kind, count in kinds.items())
        vendor = next(iter(kinds)).profile.vendor
        counts = (sum(kinds.values()), gpus, free[model], unhealthy[model], *_count_islands(cluster, model))
        largest = {level: 0 if is_silent else gpus for level, gpus in _largest_jobs(cluster, model).items()}
        pools.append(PoolView(model, vendor, *counts, largest, closed[model]))
    return pools


def _count_islands(cluster: Cluster, model: str) -> tuple[int, int]:
    """Returns the number of a model's islands, and of those whose GPUs are all free and healthy."""
    total = whole = 0
    domains: dict[str, bool] = {}
    for leaf in cluster.leaves:
        for (kind, free, _, _, _, condition, _), nodes in leaf.nodes_by_availability.items():
            if kind.profile.model != model or not kind.has_islands:
                continue
            healthy = free if condition in (OPEN, SUSPECT) else 0
            if name := leaf.nvlink_domain:
                domains[name] = domains.get(name, True) and healthy == kind.all_gpus
                continue
            for island in (island for island in kind.islands if island.bit_count() > 1):
                total += nodes.bit_count()
                whole += nodes.bit_count() * (healthy & island == island)
    return total + len(domains), whole + sum(domains.values())


def _largest_jobs(cluster: Cluster, model: str) -> dict[str, int]:
    """Returns, by level, the most GPUs that a job with default workers could start on in one domain."""
    levels = cluster.inventory.levels
    frees: set[tuple[NodeType, int]] = set()
    in_whole_nodes = Counter[tuple[str, object, int]]()  # by level, domain and size of node
    for leaf in cluster.leaves:
        for (kind, free, _, _, _, condition, _), nodes in leaf.nodes_by_availability.items():
            if kind.profile.model != model or condition == CLOSED:
                continue
            frees.add((kind, free))
            if free == kind.all_gpus:
                gpus = kind.gpus * nodes.bit_count()
                in_whole_nodes["cluster", (), kind.gpus] += gpus
                for depth, level in enumerate(levels, 1):
                    in_whole_nodes[level, leaf.path[:depth], kind.gpus] += gpus
                if leaf.nvlink_domain:
                    in_whole_nodes["island", leaf.nvlink_domain, kind.gpus] += gpus
    in_node = max((free.bit_count() for _, free in frees), default=0)
    in_island = max(((free & mask).bit_count() for kind, free in frees for mask in kind.islands), default=0)
    largest = {"island": in_island} | dict.fromkeys(("node", *reversed(levels), "cluster"), in_node)
    for (level, _, _), gpus in in_whole_nodes.items():
        largest[level] = max(largest[level], gpus)
    return largest


def _fabric_view(state: RegionState, reader: Reader) -> FabricView | None:
    fabric, config = state.fabric, state.config
    if not (fabric.is_configured or fabric.confirmed < fabric.version):
        return None
    failure = None
    if fabric.failure:
        failure = fabric.failure.message if reader.sees_all else FabricFailure(None).reason().message
    switches = [_switch_view(state, switch) for switch in config.switches]
    return FabricView(fabric.version, fabric.confirmed, failure, switches, len(fabric.partitions))


def _switch_view(state: RegionState, switch: Switch) -> SwitchView:
    ports = [pool for pool in state.federation.spine.ports if pool.switch == switch.name]
    circuits = [
        CircuitView(circuit.between, circuit.ports, confirmed=since <= state.fabric.confirmed)
        for circuit, since in sorted(state.fabric.circuits.items())
        if circuit.switch == switch.name
    ]
    return SwitchView(
        name=switch.name,
        port_gbps=switch.port_gbps,
        ports={pool.end: pool.count for pool in ports},
        free_ports={pool.end: max(pool.count - pool.used, 0) for pool in ports},
        circuits=circuits,
    )


def drain_view(state: RegionState, cluster: str, reader: Reader = AUDITOR) -> DrainView:
    """Returns a cluster's drained nodes, and the reader's jobs that are still on them."""
    if cluster not in state.clusters:
        raise RefusedError("not_found", describe_unknown("cluster", cluster, state.clusters))
    nodes = sorted(name for name, node in state.clusters[cluster].nodes.items() if node.drained)
    drained = set(nodes)  # by name, since a job in a slice holds the slice's own copies of nodes
    jobs = {
        attempt.job.id: JobOnDrained(attempt.job.id, attempt.job.spec.name, _is_preemptible(attempt.job))
        for attempt in state.attempts.values()
        if (holds := attempt.footprint.nodes.get(cluster))
        and not drained.isdisjoint(node.name for node in holds.nodes)
        and reader.sees(attempt.job.tenant)
    }
    return DrainView(cluster, tuple(nodes), tuple(jobs.values()))


def _is_preemptible(job: Job) -> bool:
    return (job.membership.slice or job).spec.preemptible
