"""The facts about a search that found nothing: its cause, and what rules out each node."""

from collections import Counter

from msgspec import Struct

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.diagnosis.suggestions import HOST_KEYS, suggest_changes
from spanloom_gateway.core.placement.options import accepts_profile, options_for
from spanloom_gateway.core.placement.search import Miss, has_room
from spanloom_gateway.core.placement.variants import Variant
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import CLOSED, IDLE, Availability
from spanloom_gateway.core.topology.shape import WorkerShape, fit_of, gpus_with_local_nics
from spanloom_schemas.api.jobs import Analysis

# The keys of `Analysis.ruled_out`, in order.
NODE_CAUSES = (
    *("cluster", "silent", "machine", "accelerator", "worker_size", "local_nics", "groups"),
    *("unavailable", "exclusive", "gpus", *HOST_KEYS, "nothing"),
)


class GangSize(Struct, frozen=True):
    workers: int
    gpus_per_worker: int
    model: str


class NoRoom(Struct, frozen=True):
    may_span: bool
    free_slots: list[tuple[GangSize, dict[str, int | None]]]  # for each variant, by cluster; None if silent


class SpineFull(Struct, frozen=True):
    may_span: bool
    mbps: int
    has_switches: bool


class NoHardware(Struct, frozen=True):
    gpus_by_model: dict[str, int]
    limiting_keys: list[str] | None  # the job's keys that rule out nodes; None if there are too few GPUs


class TooLarge(Struct, frozen=True):
    size: GangSize
    slots_if_empty: int


class NotJoinable(Struct, frozen=True):
    """There are enough slots, but not in one domain, nor in any that the spine can join."""

    size: GangSize
    mbps: int
    switched_cluster: str | None  # one that would hold the gang if its groups could be joined


def diagnose_wait(federation: Federation, demand: Demand, miss: Miss) -> NoRoom | SpineFull:
    """Returns what is lacking for a demand that would fit if the region were empty."""
    options = federation.cached(options_for, demand)
    variants, may_span = options.spanning or options.local, bool(options.spanning)
    if miss.cause == "spine_full":
        return SpineFull(may_span, variants[0].spine_mbps, bool(federation.spine.ports))
    return NoRoom(may_span, [(_size_of(variant), _free_slots(federation, variant)) for variant in variants])


def diagnose_never_fits(federation: Federation, demand: Demand) -> NoHardware | TooLarge | NotJoinable:
    """Returns why a demand would not fit even if the region were empty."""
    variants = federation.cached(options_for, demand).considered
    if not variants:
        totals = federation.gpus_by_model()
        return NoHardware(totals, None if demand.gpus > max(totals.values(), default=0) else _limits(demand))
    closest = max(variants, key=lambda variant: variant.slots_if_empty / variant.workers)
    if closest.slots_if_empty < closest.workers:
        return TooLarge(_size_of(closest), closest.slots_if_empty)
    cluster = next((site.cluster.name for site in closest.sites if site.holds_all_if_empty), None)
    return NotJoinable(_size_of(closest), closest.spine_mbps, cluster)


def analyse_miss(federation: Federation, demand: Demand) -> Analysis:
    """Returns the nodes ruled out and the changes that would help, or nothing if the demand fits now."""
    if has_room(federation, demand):
        return Analysis()
    if (options := federation.cached(options_for, demand)).could_fit:
        nearest = suggest_changes(federation, demand, lambda changed: has_room(federation, changed))
    else:
        nearest = federation.cached(feasible_suggestions, demand)
    largest = options.groups[0].demand if options.groups else demand
    return Analysis(ruled_out=_count_ruled_out(federation, largest), nearest=nearest)


def feasible_suggestions(federation: Federation, demand: Demand) -> list[str]:
    """Returns the changes with which the job would fit if the region were empty."""
    return suggest_changes(federation, demand, lambda changed: options_for(federation, changed).could_fit)


def _size_of(variant: Variant) -> GangSize:
    return GangSize(variant.workers, variant.sites[0].shape.gpus, variant.model)


def _free_slots(federation: Federation, variant: Variant) -> dict[str, int | None]:
    sites = {site.cluster.name: site for site in variant.sites}
    return {name: None if name in federation.silent else sites[name].capacity(True).total for name in sites}


def _limits(demand: Demand) -> list[str]:
    values = {
        "accelerator": demand.vendor or demand.models or demand.min_hbm_gib,
        "machine": demand.machine,
        "gpus_per_worker": demand.gpus_per_worker,
        "per_worker": any(demand.host),
        "local_nics": demand.local_nics,
        "parallelism.tensor": dict(demand.sizes)["tensor"] > 1,
        "within": demand.within,
        "groups_within": demand.groups_within,
    }
    return [key for key, value in values.items() if value]


def _count_ruled_out(federation: Federation, demand: Demand) -> dict[str, int]:
    """Counts the region's nodes by the first thing that keeps the job's workers off each."""
    sites = [site for variant in federation.cached(options_for, demand).considered for site in variant.sites]
    counts = Counter[str]()
    for name, cluster in federation.clusters.items():
        if name not in federation.members:
            continue
        if name not in demand.clusters or name in federation.silent:
            counts["silent" if name in demand.clusters else "cluster"] += cluster.types.total()
            continue
        shapes = [site.shape_with_throttled for site in sites if site.cluster is cluster]
        alike = Counter[Availability]()
        for leaf in cluster.leaves:
            alike.update({key: nodes.bit_count() for key, nodes in leaf.nodes_by_availability.items()})
        for availability, nodes in alike.items():
            counts[_node_cause(demand, shapes, availability)] += nodes
    return {cause: counts[cause] for cause in NODE_CAUSES if counts[cause]}


def _node_cause(demand: Demand, shapes: list[WorkerShape], availability: Availability) -> str:
    kind, free, *host_free, condition, _ = availability
    if any(fit_of(shape, availability) for shape in shapes):
        return "nothing"
    if demand.machine not in (None, kind.profile.machine):
        return "machine"
    if demand.gpus and not (kind.gpus and accepts_profile(demand, kind.profile)):
        return "accelerator"
    fit_if_empty = [shape for shape in shapes if fit_of(shape, kind.empty_availability)]
    gpus = min((shape.gpus for shape in fit_if_empty), default=demand.gpus_per_worker or min(demand.gpus, 1))
    short = [key for key, has, needs in zip(HOST_KEYS, host_free, demand.host, strict=True) if needs > has]
    if gpus > kind.gpus:
        return "worker_size"
    if not fit_if_empty and not short:
        near = gpus_with_local_nics(kind, kind.gpus, demand.host[2])
        return "local_nics" if demand.local_nics and near != kind.all_gpus else "groups"
    if condition == CLOSED:
        return "unavailable"
    if any(fit_of(shape, (*availability[:6], IDLE)) for shape in shapes):
        return "exclusive"
    return short[0] if short and (free.bit_count() >= gpus or not fit_if_empty) else "gpus"
