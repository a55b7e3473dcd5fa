"""Finds a placement that the hardware has room for and that the tenant's ceilings allow."""

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.fairness.accounts import Account
from spanloom_gateway.core.fairness.resources import Amounts, charge_of, gpu_amounts, host_amounts
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.search import Miss, Search
from spanloom_gateway.core.placement.variants import Variant
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint, footprint_of
from spanloom_gateway.core.topology.shape import accepts
from spanloom_schemas.log.gang import Placement


class Booking(Struct, frozen=True):
    placement: Placement
    footprint: Footprint
    charge: Amounts


class AtCeiling(Struct, frozen=True):
    account: Account
    resource: str


def find_booking(
    federation: Federation, account: Account, demand: Demand, search: Search
) -> Booking | Miss | AtCeiling:
    narrowed = within_ceilings(federation, account, demand)
    if isinstance(narrowed, AtCeiling):
        return narrowed
    choice = search(federation, narrowed)
    if isinstance(choice, Miss):
        return choice
    placement = choice.as_placement()
    footprint = footprint_of(federation, placement, demand.host)
    charge = charge_of(placement, footprint)
    # The nodes chosen may have more HBM, or lie in more clusters, than the least that was checked.
    passed = account.ceiling_passed(charge)
    return AtCeiling(*passed) if passed else Booking(placement, footprint, charge)


def within_ceilings(
    federation: Federation, account: Account, demand: Demand, *, alone: bool = False
) -> Demand | AtCeiling:
    """The demand, less the variants that a ceiling rules out."""
    if not account.has_ceiling:
        return demand
    charges = federation.cached(least_charges, demand)
    passed = {variant: account.ceiling_passed(charge, alone=alone) for variant, charge in charges.items()}
    ruled_out = tuple(variant for variant, ceiling in passed.items() if ceiling)
    if not ruled_out:
        return demand
    if len(ruled_out) < len(passed):
        return replace(demand, excluded_variants=demand.excluded_variants + ruled_out)
    return next(AtCeiling(*ceiling) for ceiling in passed.values() if ceiling)


def least_charges(federation: Federation, demand: Demand) -> dict[tuple[str, int], Amounts]:
    """The least that the job would be charged, for each model and number of workers that could hold it."""
    options = federation.cached(options_for, demand)
    charges = {}
    for variant in options.spanning:
        spine = {"spine_gbps": variant.spine_mbps}
        charges[variant.model, variant.workers] = _least_charge(variant, demand) | spine
    for variant in options.local:
        charges[variant.model, variant.workers] = _least_charge(variant, demand)
    return charges


def _least_charge(variant: Variant, demand: Demand) -> Amounts:
    profiles = [
        kind.profile for site in variant.sites for kind in site.cluster.types if accepts(site.shape, kind)
    ]
    smallest = min(profiles, key=lambda profile: profile.hbm_gib)
    return gpu_amounts(smallest, demand.gpus) | host_amounts(demand.host, variant.workers)
