"""Counts the region's nodes by the first thing that keeps a job's workers off each."""

from collections import Counter

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.diagnosis.suggestions import HOST_KEYS, nearest_requests
from spanloom_gateway.core.placement.options import options_for, suits
from spanloom_gateway.core.placement.search import has_room
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.nics import gpus_with_local_nics
from spanloom_gateway.core.topology.node import CLOSED, IDLE, Availability
from spanloom_gateway.core.topology.shape import WorkerShape, accepts, fit_of
from spanloom_schemas.api.jobs import Analysis

CAUSES = {
    "cluster": "are in clusters that it may not use",
    "silent": "are in silent clusters",
    "machine": "are not the kind of machine that it asks for",
    "accelerator": "do not have the accelerator that it asks for",
    "worker_size": "have fewer GPUs than a worker",
    "local_nics": "have too few NICs on their GPUs' sockets",
    "groups": "cannot hold its groups inside their bounds",
    "unavailable": "are unhealthy or closed",
    "exclusive": "hold work with which it may not share a node",
    "gpus": "have too few GPUs free",
    "cpus": "have too few CPUs free",
    "memory_gib": "have too little memory free",
    "rdma_gbps": "have too little RDMA bandwidth free",
    "nothing": "have room for a worker",
}


def count_ruled_out(federation: Federation, demand: Demand) -> dict[str, int]:
    variants = federation.cached(options_for, demand).considered
    counts = Counter[str]()
    for name, cluster in federation.clusters.items():
        if name not in federation.members:
            continue
        if name not in demand.clusters or name in federation.silent:
            counts["silent" if name in demand.clusters else "cluster"] += cluster.types.total()
            continue
        shapes = [
            site.shape_with_throttled for own in variants for site in own.sites if site.cluster is cluster
        ]
        rooms = Counter[Availability]()
        for leaf in cluster.leaves:
            rooms.update({room: nodes.bit_count() for room, nodes in leaf.nodes_by_availability.items()})
        for room, nodes in rooms.items():
            counts[_cause(demand, shapes, room)] += nodes
    return {cause: counts[cause] for cause in CAUSES if counts[cause]}


def _cause(demand: Demand, shapes: list[WorkerShape], room: Availability) -> str:
    kind, free, *host_free, condition, _ = room
    if any(fit_of(shape, room) for shape in shapes):
        return "nothing"
    if demand.machine not in (None, kind.profile.machine):
        return "machine"
    if demand.gpus and not (kind.gpus and suits(demand, kind.profile)):
        return "accelerator"
    own = [shape for shape in shapes if accepts(shape, kind) and fit_of(shape, kind.empty_availability)]
    gpus = min((shape.gpus for shape in own), default=demand.gpus_per_worker or min(demand.gpus, 1))
    short = [
        key for key, left, wanted in zip(HOST_KEYS, host_free, demand.host, strict=True) if wanted > left
    ]
    if gpus > kind.gpus:
        return "worker_size"
    if not own and not short:
        near = gpus_with_local_nics(kind, kind.gpus, demand.host[2])
        return "local_nics" if demand.local_nics and near != kind.all_gpus else "groups"
    if condition == CLOSED:
        return "unavailable"
    if any(fit_of(shape, (*room[:6], IDLE)) for shape in shapes):
        return "exclusive"
    return short[0] if short and (free.bit_count() >= gpus or not own) else "gpus"


def analyse_miss(federation: Federation, demand: Demand) -> Analysis:
    """Empty if the hardware has room, so that what holds the job back is something else."""
    if has_room(federation, demand):
        return Analysis()
    if federation.cached(options_for, demand).could_fit:
        nearest = nearest_requests(federation, demand, lambda changed: has_room(federation, changed))
    else:
        nearest = federation.cached(feasible_suggestions, demand)
    return Analysis(ruled_out=count_ruled_out(federation, demand), nearest=nearest)


def feasible_suggestions(federation: Federation, demand: Demand) -> list[str]:
    return nearest_requests(federation, demand, lambda changed: options_for(federation, changed).could_fit)
