"""The ways in which a demand could run on the hardware as built: which GPU model, and how many workers."""

from collections.abc import Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand, worker_sizes
from spanloom_gateway.core.placement.groups import Group, Variants, could_hold_groups, groups_of, variants_in
from spanloom_gateway.core.placement.selection import switched_groups
from spanloom_gateway.core.placement.selection.spanning import choose_span
from spanloom_gateway.core.placement.selection.switched_groups import has_switched_groups, max_joinable
from spanloom_gateway.core.placement.variants import ANY_NODE, Site, Variant, variant_of
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_schemas.spec.hardware import Profile


class Options(Struct, frozen=True):
    local: list[Variant]  # those that one cluster could hold, with only such clusters as sites
    spanning: list[Variant]  # those that may span
    considered: list[Variant]  # all that have any node, whether or not they could ever fit
    could_fit: bool
    groups: list[Group] = field(
        default_factory=list
    )  # of an unequal gang; the variants above are the first's
    group_variants: dict[str, Variants] = field(default_factory=dict)  # by model


def options_for(federation: Federation, demand: Demand) -> Options:
    """Returns the demand's variants. It depends only on the hardware, so `Federation.cached` keeps it."""
    if demand.sets:
        return _unequal_options(federation, demand)
    clusters = [cluster for name, cluster in federation.clusters.items() if name in demand.clusters]
    considered: list[Variant] = []
    for model, widths in _node_widths(clusters, demand).items():
        considered += _variants(federation, clusters, demand, model, widths)
    local = [
        replace(variant, sites=sites)
        for variant in considered
        if (sites := [site for site in variant.sites if _could_hold(federation, variant, site)])
    ]
    if local:
        spanning = considered if demand.within == "region" else []
    else:
        may_span = demand.within in (None, "region")
        spanning = [variant for variant in considered if may_span and _could_span(federation, variant)]
    could_fit = bool(local or spanning)
    return Options(_not_excluded(local, demand), _not_excluded(spanning, demand), considered, could_fit)


def _unequal_options(federation: Federation, demand: Demand) -> Options:
    """Takes the first way to group the workers that some cluster could hold. If there is none, they span."""
    merged = groups_of(demand, merge_ranks=True)
    for groups in _groupings(federation, demand, merged):
        first = federation.cached(options_for, groups[0].demand)
        local = [
            replace(variant, sites=sites)
            for variant in first.local
            if (
                sites := [
                    s
                    for s in variant.sites
                    if could_hold_groups(federation, s.cluster.name, groups, variant.model)
                ]
            )
        ]
        if local:
            break
    else:
        groups, first = merged, federation.cached(options_for, merged[0].demand)
    variants: dict[str, Variants] = {
        variant.model: {
            site.cluster.name: variants_in(site.cluster, groups, variant.model) for site in variant.sites
        }
        for variant in first.considered
    }
    spanning = [
        variant
        for variant in (first.spanning if local or not first.local else ())
        if all(_has_site(each) for each in [*zip(*variants[variant.model].values(), strict=True)][1:])
    ]
    could_fit = bool(local or spanning)
    local, spanning = _not_excluded(local, demand), _not_excluded(spanning, demand)
    return Options(local, spanning, first.considered, could_fit, groups, variants)


def _has_site(by_cluster: tuple[Variant | None, ...]) -> bool:
    return any(variant and variant.sites[0].holds_all_if_empty for variant in by_cluster)


def _groupings(federation: Federation, demand: Demand, merged: list[Group]) -> list[list[Group]]:
    """Returns the ways to try. Only as one group do ranks keep bounds, or get circuits between them."""
    is_structured = (
        demand.model or demand.groups_within or any(n > 1 for name, n in demand.sizes if name != "data")
    )
    is_switched = any(cluster in federation.spine.switched_clusters for cluster in demand.clusters)
    if is_structured or is_switched or demand.within not in (None, "cluster", "region"):
        return [merged]
    exact = groups_of(demand, merge_ranks=False)
    if len(exact) == len(merged):
        return [merged]
    # One group lies closer together than several, so it goes first where it wastes no room.
    is_alike = len({(each.gpus, each.excluded_nodes) for _, each in merged[0].members}) == 1
    slots = (
        sum(variant.slots_if_empty for variant in federation.cached(options_for, group.demand).considered)
        for group in (merged[0], *exact[: len(exact) - len(merged) + 1])
    )
    return [merged, exact] if is_alike and len(set(slots)) == 1 else [exact, merged]


def _not_excluded(variants: list[Variant], demand: Demand) -> list[Variant]:
    return [
        replace(variant, sites=sites)
        for variant in variants
        if (variant.model, variant.workers) not in demand.excluded_variants
        and (sites := [site for site in variant.sites if site.cluster.name not in demand.excluded_clusters])
    ]


def accepts_profile(demand: Demand, profile: Profile) -> bool:
    return (
        demand.vendor in (None, profile.vendor)
        and (demand.models is None or profile.model in demand.models)
        and profile.hbm_gib >= demand.min_hbm_gib
        and demand.machine in (None, profile.machine)
    )


def _could_hold(federation: Federation, variant: Variant, site: Site) -> bool:
    if not (site.holds_all_if_empty and has_switched_groups(federation, site.cluster)):
        return site.holds_all_if_empty
    slots = switched_groups.slots_by_group(site.cluster, site.cluster.capacity_if_empty(site.shape))
    return max(slots.values()) >= variant.workers or bool(
        choose_span(federation.spine, slots, variant.workers, variant.spine_mbps, as_built=True)
    )


def _could_span(federation: Federation, variant: Variant) -> bool:
    slots, mbps = {site.cluster.name: site.slots_if_empty for site in variant.sites}, variant.spine_mbps
    for site in variant.sites:
        if has_switched_groups(federation, site.cluster):
            empty = site.cluster.capacity_if_empty(site.shape)
            slots[site.cluster.name] = max_joinable(federation, site.cluster, empty, mbps, as_built=True)
    return bool(choose_span(federation.spine, slots, variant.workers, mbps, as_built=True))


def _node_widths(clusters: list[Cluster], demand: Demand) -> dict[str, list[int]]:
    """Returns the GPUs per node, largest first, of each model that the job accepts."""
    if not demand.gpus:
        return {"": [0]}
    widths: dict[str, set[int]] = {}
    for kind in (kind for cluster in clusters for kind in cluster.types if kind.gpus):
        if accepts_profile(demand, kind.profile):
            widths.setdefault(kind.profile.model, set()).add(kind.gpus)
    return {model: sorted(widths[model], reverse=True) for model in sorted(widths)}


def _variants(
    federation: Federation, clusters: list[Cluster], demand: Demand, model: str, widths: list[int]
) -> Iterator[Variant]:
    """Yields one variant for each size of worker that this model's nodes call for."""
    if demand.gpus_per_worker or not demand.gpus:
        if variant := variant_of(clusters, demand, model, demand.gpus_per_worker or 0, ANY_NODE):
            yield variant
        return
    by_size: dict[int, list[int]] = {}
    for width in widths:
        by_size.setdefault(next(worker_sizes(demand, width)), []).append(width)
    local = spanning = False
    for size, size_widths in by_size.items():
        if variant := variant_of(clusters, demand, model, size, range(size_widths[-1], size_widths[0] + 1)):
            local = local or any(site.holds_all_if_empty for site in variant.sites)
            spanning = spanning or (len(by_size) > 1 and _could_span(federation, variant))
            yield variant
    # Large nodes take small workers only for a job that needs both sizes of node.
    if len(by_size) > 1 and not local:
        mixed = variant_of(clusters, demand, model, min(by_size), ANY_NODE)
        if mixed and (not spanning or any(site.holds_all_if_empty for site in mixed.sites)):
            yield mixed
