"""Puts a placement, or the lack of one, into words."""

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.diagnosis.misses import (
    CAUSES,
    feasible_suggestions,
)
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.search import Miss
from spanloom_gateway.core.placement.variants import Variant
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_schemas.api.jobs import Analysis, Estimate
from spanloom_schemas.errors import join_words
from spanloom_schemas.log.gang import PlacedPart, Placement, SpineHold
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import MAX_WORKERS
from spanloom_schemas.values import from_milli, to_milli


def describe_placement(federation: Federation, demand: Demand, placement: Placement) -> list[str]:
    gpus = len(placement.devices[0].gpus)
    lines = []
    for part in placement.parts:
        size = _count(len(part.nodes), "worker") + (f" of {gpus} x {placement.model}" if gpus else "")
        lines.append(f"{part.cluster}: {size}, on {_domains(federation.clusters[part.cluster], part)}.")
    options = federation.cached(options_for, demand)
    if not placement.spine:
        if any(variant.traffic for variant in options.local) and len(set(placement.parts[0].nodes)) > 1:
            return [*lines, "Of the placements compared, that had the least modelled communication time."]
        return [*lines, "That was the smallest kind of domain with room for the whole gang."]
    holds = [_describe_hold(federation, hold) for hold in placement.spine]
    if len(placement.parts) == 1:
        return [*lines, "No one group had room, so it takes the fewest that circuits can join.", *holds]
    if options.local:
        lines.append("It spans because no one cluster had room, and `within: region` allows it.")
    else:
        lines.append("It spans because no one cluster could hold it, even when empty.")
    unstated = (
        "worked out from its `model`" if demand.model else "the region's default, as the job states none"
    )
    source = "as the job asks" if demand.spine_mbps else unstated
    lines.append(
        f"These are the fewest clusters with room and with {placement.spine_gbps:g} Gb/s between neighbours "
        f"({source}); of the sets compared, they have the shortest and then the widest routes."
    )
    return lines + holds


def _describe_hold(federation: Federation, hold: SpineHold) -> str:
    link, ends = federation.spine.links[hold.between], " - ".join(hold.between)
    if link.switch is None:
        return f"Spine {ends}: the run's share is {hold.gbps:g} of {from_milli(link.working_mbps):g} Gb/s."
    switch, circuits = link.switch, _count(link.circuits_for(to_milli(hold.gbps)), "circuit")
    return (
        f"Switch {switch.name}, {ends}: the run's {hold.gbps:g} Gb/s take {circuits} of "
        f"{switch.port_gbps:g} Gb/s. Setting up a new one delays the start by {switch.reconfigure_s:g} s."
    )


def describe_analysis(analysis: Analysis) -> list[str]:
    lines = []
    for dimension, spread in analysis.spread.items():
        narrowest_first = list(spread.items())[::-1]
        # Above the first level that holds every group whole, there is no more to say.
        last = next((at for at, (_, count) in enumerate(narrowest_first) if count == 1), len(spread))
        counts = " in ".join(_count(count, level) for level, count in narrowest_first[: last + 1])
        lines.append(f"Each {dimension} group lies on at most {counts}.")
    if analysis.estimate:
        lines += _describe_estimate(analysis.estimate)
    if analysis.ruled_out:
        causes = (f"{nodes:,} {CAUSES[cause]}" for cause, nodes in analysis.ruled_out.items())
        lines.append(f"Of {_count(sum(analysis.ruled_out.values()), 'node')}, {join_words(causes, 'and')}.")
    if analysis.nearest:
        lines.append(
            f"The hardware could hold it with {join_words(f'`{each}`' for each in analysis.nearest)}."
        )
    return lines


def _describe_estimate(estimate: Estimate) -> list[str]:
    lines = [
        f"Communication takes about {_duration(estimate.communication_s)} a step, with nothing overlapped. "
        "That is a model's estimate, not a measurement."
    ]
    lines += [
        f"  {own.dimension}: {_duration(own.seconds)} of {own.collective} ({own.algorithm}), "
        f"{own.calls:,.0f} x {own.bytes_per_call / 1e6:,.1f} MB, limited by {own.bottleneck}."
        for own in estimate.traffic
    ]
    if estimate.bubble:
        lines.append(f"The pipeline's bubble leaves each stage idle for {estimate.bubble:.0%} of a step.")
    if slowest := max(estimate.traffic, key=lambda own: own.seconds, default=None):
        lines.append(f"The bottleneck is {slowest.bottleneck}, at {slowest.bottleneck_gbps:,.0f} Gb/s.")
    return lines


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _domains(cluster: Cluster, part: PlacedPart) -> str:
    nodes = set(map(cluster.nodes.__getitem__, part.nodes))
    counts = [_count(len(nodes), "node")]
    touched = {node.leaf.index for node in nodes if node.leaf is not None}
    for level in cluster.tree.levels[:0:-1]:
        names = [level.paths[domain][-1] for domain in sorted(touched)]
        if any(names):
            counts.append(f"{level.name} {names[0]}" if len(names) == 1 else _count(len(names), level.name))
        touched = {level.parents[domain] for domain in touched}
    return " in ".join(counts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def describe_miss(federation: Federation, demand: Demand, miss: Miss) -> Reason:
    if miss.cause == "never_fits":
        return describe_never_fits(federation, demand)
    options = federation.cached(options_for, demand)
    if miss.cause == "spine_full":
        gbps = from_milli((options.spanning or options.local)[0].spine_mbps)
        across = "clusters" if options.spanning else "groups"
        ports = ", and the switches have too few ports free" if federation.spine.ports else ""
        return Reason(
            "spine_full",
            f"enough GPUs are free across {across}, but no route between them has {gbps} Gb/s free{ports}",
        )
    variants = options.spanning or options.local
    needs = "; or ".join(_needs_and_room(federation, variant) for variant in variants)
    where = "across clusters" if options.spanning else f"in one {demand.within or 'cluster'}"
    return Reason("no_room", f"waiting for room {where} for {needs}")


def describe_never_fits(federation: Federation, demand: Demand) -> Reason:
    reason = _why_never(federation, demand)
    if nearest := federation.cached(feasible_suggestions, demand):
        return Reason(reason.code, f"{reason.message}; try {join_words(f'`{change}`' for change in nearest)}")
    return reason


def _why_never(federation: Federation, demand: Demand) -> Reason:
    variants = federation.cached(options_for, demand).considered
    if not variants:
        return Reason("no_such_hardware", _no_node(federation, demand))
    roomiest = max(
        variants, key=lambda variant: sum(site.slots_if_empty for site in variant.sites) / variant.workers
    )
    slots, needs = sum(site.slots_if_empty for site in roomiest.sites), _needs(roomiest)
    if slots < roomiest.workers:
        needs += " in groups that keep `groups_within`" if demand.groups_within else ""
        return Reason(
            "too_large", f"the job needs {needs}, and even when empty its clusters hold only {slots}"
        )
    gbps = from_milli(roomiest.spine_mbps)
    if site := next((site for site in roomiest.sites if site.holds_all_if_empty), None):
        return Reason(
            "no_spine",
            f"no one group of {site.cluster.name} can hold {needs}, "
            f"and its switches cannot join enough of them at {gbps} Gb/s",
        )
    if demand.within not in (None, "region"):
        return Reason("too_large", f"within: no {demand.within} can hold {needs}, even when empty")
    return Reason(
        "no_spine",
        f"no one cluster can hold {needs}, and the spine cannot join enough of them at {gbps} Gb/s",
    )


def _no_node(federation: Federation, demand: Demand) -> str:
    totals = federation.gpus_by_model()
    have = ", ".join(f"{gpus:,} {model}" for model, gpus in sorted(totals.items())) or "no GPUs"
    if demand.gpus > max(totals.values(), default=0):
        return f"the job needs {demand.gpus:,} GPUs of one model, and the region has {have}"
    asked = {
        "accelerator": demand.vendor or demand.models or demand.min_hbm_gib,
        "machine": demand.machine,
        "gpus_per_worker": demand.gpus_per_worker,
        "per_worker": any(demand.host),
        "local_nics": demand.local_nics,
        "parallelism.tensor": dict(demand.sizes)["tensor"] > 1,
        "within": demand.within,
        "groups_within": demand.groups_within,
    }
    keys = ", ".join(key for key, value in asked.items() if value) or f"the limit of {MAX_WORKERS} workers"
    return f"no node in {', '.join(demand.clusters)} can meet {keys}; the region has {have}"


def _needs(variant: Variant) -> str:
    gpus = variant.sites[0].shape.gpus
    workers = "1 worker" if variant.workers == 1 else f"{variant.workers:,} workers"
    return f"{workers} of {gpus} x {variant.model}" if gpus else workers


def _needs_and_room(federation: Federation, variant: Variant) -> str:
    room = (
        f"{site.cluster.name} is silent"
        if site.cluster.name in federation.silent
        else f"{site.cluster.name} has room for {site.cluster.capacity(site.shape_with_throttled).total}"
        for site in variant.sites
    )
    return f"{_needs(variant)} ({', '.join(room)})"
