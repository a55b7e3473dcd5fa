"""Puts the facts about a placement or a miss into sentences."""

from collections import Counter
from collections.abc import Iterable

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.diagnosis import misses
from spanloom_gateway.core.placement.diagnosis.analysis import Basis, basis_of
from spanloom_gateway.core.placement.diagnosis.spread import domains_used
from spanloom_gateway.core.placement.groups import Group
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.search import Miss
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.api.jobs import Analysis, Contention, Estimate
from spanloom_schemas.errors import count, join_words
from spanloom_schemas.log.gang import PlacedPart, Placement
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import MAX_WORKERS
from spanloom_schemas.values import from_milli, to_milli

_LEAST_SLOWDOWN = 0.0005
_BASES: dict[Basis, str] = {
    "least_cost": "Of the placements compared, that had the least modelled cost to it and its neighbours.",
    "smallest_domain": "That was the smallest kind of domain with room for the whole gang.",
    "fewest_groups": "No one group had room, so it takes the fewest that circuits can join.",
    "no_cluster_free": "It spans because no one cluster had room, and `within: region` allows it.",
    "no_cluster_big_enough": "It spans because no one cluster could hold it, even when empty.",
}
_NODE_CAUSES = {
    "cluster": "are outside the clusters that it may use",
    "silent": "are in silent clusters",
    "machine": "are not the kind of machine that it asks for",
    "accelerator": "do not have the accelerator that it asks for",
    "worker_size": "have fewer GPUs than a worker",
    "local_nics": "have too few NICs on their GPUs' sockets",
    "groups": "cannot hold its groups inside their bounds",
    "unavailable": "take no new work",
    "exclusive": "hold work with which it may not share a node",
    "gpus": "have too few GPUs free",
    "cpus": "have too few CPUs free",
    "memory_gib": "have too little memory free",
    "rdma_gbps": "have too little RDMA bandwidth free",
    "nothing": "have room for a worker",
}
_SINGULAR = {"are": "is", "do": "does", "have": "has", "take": "takes", "hold": "holds"}


def describe_placement(federation: Federation, demand: Demand, placement: Placement) -> list[str]:
    """Says where a gang runs, why there, and what it reserves on the spine."""
    lines = []
    for part in placement.parts:
        sizes = (misses.GangSize(amount, gpus, placement.model) for gpus, amount in _by_gpus(placement, part))
        size = join_words(map(_size, sizes), "and")
        domains = [count(len(set(part.nodes)), "node")] + [
            f"{level} {names[0]}" if len(names) == 1 else count(len(names), level)
            for level, names in domains_used(federation.clusters[part.cluster], part)
        ]
        lines.append(f"{part.cluster}: {size}, on {' in '.join(domains)}.")
    lines.append(_BASES[basis_of(federation, demand, placement)])
    if placement.spine and len(placement.parts) > 1:
        source = (
            "worked out from its `model`" if demand.model else "the region's default, as the job states none"
        )
        lines.append(
            f"These are the fewest clusters with room and with {placement.spine_gbps:g} Gb/s between "
            f"neighbours ({'as the job asks' if demand.spine_mbps else source}); of the sets compared, "
            "they have the shortest and then the widest routes."
        )
    return lines + [_link_share(federation.spine.links[hold.between], hold.gbps) for hold in placement.spine]


def _by_gpus(placement: Placement, part: PlacedPart) -> Iterable[tuple[int, int]]:
    """Returns each size of worker in the part, with how many have it."""
    gpus = [len(devices.gpus) for devices in placement.devices]
    if len(set(gpus)) == 1:
        return [(gpus[0], len(part.devices))]
    return Counter(gpus[at] for at in part.devices).items()


def describe_analysis(analysis: Analysis) -> list[str]:
    lines = []
    # With no other dimension, the one data group is the gang, whose place has been told already.
    spreads = {} if analysis.spread.keys() == {"data"} else analysis.spread
    for dimension, spread in spreads.items():
        narrowest_first = list(spread.items())[::-1]
        # Levels above the first that holds every group whole would add nothing.
        last = next((index for index, (_, amount) in enumerate(narrowest_first) if amount == 1), len(spread))
        counts = " in ".join(count(amount, level) for level, amount in narrowest_first[: last + 1])
        lines.append(f"Each {dimension} group lies on at most {counts}.")
    if analysis.estimate:
        lines += _estimate(analysis.estimate)
    if analysis.contention:
        lines.append(_contention(analysis.contention))
    if analysis.ruled_out:
        causes = (_nodes_that(nodes, _NODE_CAUSES[cause]) for cause, nodes in analysis.ruled_out.items())
        lines.append(f"Of {count(sum(analysis.ruled_out.values()), 'node')}, {join_words(causes, 'and')}.")
    if analysis.nearest:
        lines.append(f"It would fit with {_changes(analysis.nearest)}.")
    return lines


def _nodes_that(nodes: int, predicate: str) -> str:
    verb, _, rest = predicate.partition(" ")
    return f"{nodes:,} {_SINGULAR.get(verb, verb) if nodes == 1 else verb} {rest}"


def describe_miss(federation: Federation, demand: Demand, miss: Miss) -> Reason:
    """Says why a search for the demand found nothing."""
    if miss.cause == "never_fits":
        return describe_never_fits(federation, demand)
    facts = misses.diagnose_wait(federation, demand, miss)
    if isinstance(facts, misses.SpineFull):
        free = f"enough GPUs are free across {'clusters' if facts.may_span else 'groups'}"
        route = f"no route between them has {from_milli(facts.mbps)} Gb/s free"
        ports = ", and the switches have too few ports free" if facts.has_switches else ""
        return Reason("spine_full", f"{free}, but {route}{ports}")
    where = "across clusters" if facts.may_span else f"in one {demand.within or 'cluster'}"
    needs = "; or ".join(f"{_size(size)} ({_free_slots(slots)})" for size, slots in facts.free_slots)
    if others := federation.cached(options_for, demand).groups[1:]:
        needs += f", and beside them for {_groups(others)}"
    return Reason("no_room", f"waiting for room {where} for {needs}")


def describe_never_fits(federation: Federation, demand: Demand) -> Reason:
    """Says why the demand would not fit even an empty region, and which changes would."""
    groups = federation.cached(options_for, demand).groups
    largest = groups[0].demand if groups else demand
    if groups and federation.cached(options_for, largest).could_fit:
        message = (
            f"roles: even when empty, no cluster can hold {_groups(groups[1:])} beside {_groups(groups[:1])}"
        )
        reason = Reason("too_large", message)
    else:
        reason = _never_fits(largest, misses.diagnose_never_fits(federation, largest))
    changes = federation.cached(misses.feasible_suggestions, demand)
    return Reason(reason.code, f"{reason.message}; try {_changes(changes)}") if changes else reason


def _never_fits(demand: Demand, facts: misses.NoHardware | misses.TooLarge | misses.NotJoinable) -> Reason:
    if isinstance(facts, misses.NoHardware):
        return Reason("no_such_hardware", _no_hardware(demand, facts))
    size = _size(facts.size)
    if isinstance(facts, misses.TooLarge):
        size += " in groups that keep `groups_within`" if demand.groups_within else ""
        limit = f"even when empty its clusters hold only {facts.slots_if_empty}"
        return Reason("too_large", f"the job needs {size}, and {limit}")
    join = f"cannot join enough of them at {from_milli(facts.mbps)} Gb/s"
    if cluster := facts.switched_cluster:
        return Reason("no_spine", f"no one group of {cluster} can hold {size}, and its switches {join}")
    if demand.within not in (None, "region"):
        return Reason("too_large", f"within: no {demand.within} can hold {size}, even when empty")
    return Reason("no_spine", f"no one cluster can hold {size}, and the spine {join}")


def _no_hardware(demand: Demand, facts: misses.NoHardware) -> str:
    have = ", ".join(f"{gpus:,} {model}" for model, gpus in sorted(facts.gpus_by_model.items())) or "no GPUs"
    if facts.limiting_keys is None:
        return f"the job needs {count(demand.gpus, 'GPU')} of one model, and the region has {have}"
    keys = ", ".join(facts.limiting_keys) or f"the limit of {MAX_WORKERS} workers"
    return f"no node in {', '.join(demand.clusters)} can meet {keys}; the region has {have}"


def _link_share(link: Link, gbps: float) -> str:
    ends, switch = " - ".join(link.between), link.switch
    if switch is None:
        return f"Spine {ends}: the run's share is {gbps:g} of {from_milli(link.working_mbps):g} Gb/s."
    circuits = count(link.circuits_for(to_milli(gbps)), "circuit")
    return (
        f"Switch {switch.name}, {ends}: the run's {gbps:g} Gb/s take {circuits} of "
        f"{switch.port_gbps:g} Gb/s. Setting up a new one delays the start by {switch.reconfigure_s:g} s."
    )


def _estimate(estimate: Estimate) -> list[str]:
    lines = [
        f"Communication takes about {_duration(estimate.communication_s)} a step, with nothing overlapped. "
        "That is a model's estimate, not a measurement."
    ]
    lines += [
        f"  {flow.dimension}: {_duration(flow.seconds)} of {flow.collective} ({flow.algorithm}), "
        f"{flow.calls:,.0f} x {flow.bytes_per_call / 1e6:,.1f} MB, limited by {flow.bottleneck}."
        for flow in estimate.traffic
    ]
    if estimate.bubble:
        lines.append(f"The pipeline's bubble leaves each stage idle for {estimate.bubble:.0%} of a step.")
    if slowest := max(estimate.traffic, key=lambda flow: flow.seconds, default=None):
        lines.append(f"The bottleneck is {slowest.bottleneck}, at {slowest.bottleneck_gbps:,.0f} Gb/s.")
    return lines


def _contention(shared: Contention) -> str:
    own = "does not slow it"
    if shared.slowdown >= _LEAST_SLOWDOWN:
        own = f"adds about {_duration(shared.delay_s)} ({shared.slowdown:.1%}) to its step"
    others = f"the time of about {shared.others_gpus:,.1f} GPUs" if shared.others_gpus >= 0.05 else "nothing"
    return (
        f"It shares {shared.link} ({shared.gbps:,.0f} Gb/s), where other traffic has a load of "
        f"{shared.load:.1%}. By the model, sharing {own}, and costs other jobs {others}."
    )


def _free_slots(by_cluster: dict[str, int | None]) -> str:
    return ", ".join(
        f"{name} is silent" if slots is None else f"{name} has room for {slots}"
        for name, slots in by_cluster.items()
    )


def _size(size: misses.GangSize) -> str:
    workers = count(size.workers, "worker")
    return f"{workers} of {size.gpus_per_worker} x {size.model}" if size.gpus_per_worker else workers


def _groups(groups: list[Group]) -> str:
    return join_words(map(_group, groups), "and")


def _group(group: Group) -> str:
    demand, workers = group.demand, sum(len(workers) for workers, _ in group.members)
    host = zip(demand.host, ("CPUs", "GiB", "Gb/s of RDMA"), strict=True)
    needs = [
        count(demand.gpus_per_worker or 0, "GPU"),
        *(f"{from_milli(n)} {unit}" for n, unit in host if n),
    ]
    return f"{count(workers, 'worker')} ({', '.join(needs)})"


def _changes(changes: list[str]) -> str:
    return join_words(f"`{change}`" for change in changes)


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
