"""Puts into words why a search found nothing."""

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.nearest import nearest_requests
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.ruled_out import count_ruled_out
from spanloom_gateway.core.placement.search import Miss, has_room
from spanloom_gateway.core.placement.variants import Variant
from spanloom_gateway.core.topology.federation import Federation
from spanloom_schemas.gang import Reason
from spanloom_schemas.job import MAX_WORKERS
from spanloom_schemas.values import from_milli
from spanloom_schemas.views import Analysis
from spanloom_schemas.wording import listing


def describe_miss(federation: Federation, demand: Demand, miss: Miss) -> Reason:
    if miss.cause == "never_fits":
        return describe_never_fits(federation, demand)
    options = federation.derive(options_for, demand)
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


def analyse_miss(federation: Federation, demand: Demand) -> Analysis:
    """Empty if the hardware has room, so that what holds the job back is something else."""
    if has_room(federation, demand):
        return Analysis()
    if federation.derive(options_for, demand).could_fit:
        nearest = nearest_requests(federation, demand, lambda changed: has_room(federation, changed))
    else:
        nearest = federation.derive(_nearest_possible, demand)
    return Analysis(ruled_out=count_ruled_out(federation, demand), nearest=nearest)


def describe_never_fits(federation: Federation, demand: Demand) -> Reason:
    reason = _why_never(federation, demand)
    if nearest := federation.derive(_nearest_possible, demand):
        return Reason(reason.code, f"{reason.message}; try {listing(f'`{change}`' for change in nearest)}")
    return reason


def _nearest_possible(federation: Federation, demand: Demand) -> list[str]:
    return nearest_requests(federation, demand, lambda changed: options_for(federation, changed).could_fit)


def _why_never(federation: Federation, demand: Demand) -> Reason:
    variants = federation.derive(options_for, demand).considered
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
        else f"{site.cluster.name} has room for {site.cluster.counts(site.shape_with_throttled).total}"
        for site in variant.sites
    )
    return f"{_needs(variant)} ({', '.join(room)})"
