"""Finds a placement that the hardware has room for, and tests it against the tenant's ceilings and floor."""

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core import effort
from spanloom_gateway.core.cost.gangs import gang_footprint
from spanloom_gateway.core.demand import Demand, SetDemand
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.search import Miss, Search
from spanloom_gateway.core.placement.variants import Variant
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.exclusive import ExclusiveCharge, gang_charge
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts, add, gpu_amounts, host_amounts
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.topology.node import OPEN
from spanloom_gateway.core.topology.shape import accepts
from spanloom_schemas.log.gang import Placement


class Booking(Struct, frozen=True):
    """A placement, with what it would occupy and what its tenant would be charged."""

    placement: Placement
    footprint: Footprint
    charge: Amounts

    @property
    def has_throttled_node(self) -> bool:
        return any(node.condition != OPEN for node in self.footprint.all_nodes())


class AtCeiling(Struct, frozen=True):
    account: Account
    resource: str


def find_booking(
    federation: Federation, account: Account, demand: Demand, search: Search
) -> Booking | Miss | AtCeiling:
    narrowed = within_ceilings(federation, account, demand)
    if isinstance(narrowed, AtCeiling):
        return narrowed
    effort.spend(1)
    choice = search(federation, narrowed)
    if isinstance(choice, Miss):
        return choice
    booking = booking_of(federation, choice.as_placement(), demand)
    # The nodes chosen may have more HBM, or lie in more clusters, than the least that was checked.
    exceeded = account.exceeded_ceiling(booking.charge)
    return AtCeiling(*exceeded) if exceeded else booking


def booking_of(federation: Federation, placement: Placement, demand: Demand) -> Booking:
    footprint = gang_footprint(federation, demand, placement)
    return Booking(placement, footprint, gang_charge(placement, footprint))


def within_ceilings(
    federation: Federation, account: Account, demand: Demand, *, alone: bool = False
) -> Demand | AtCeiling:
    """Returns the demand less the variants that a ceiling rules out, or the ceiling if it rules out all."""
    if not account.has_ceiling:
        return demand
    charges = federation.cached(min_charges, demand)
    exceeded = {variant: account.exceeded_ceiling(charge, alone=alone) for variant, charge in charges.items()}
    ruled_out = tuple(variant for variant, ceiling in exceeded.items() if ceiling)
    if not ruled_out:
        return demand
    if len(ruled_out) < len(exceeded):
        return replace(demand, excluded_variants=demand.excluded_variants + ruled_out)
    return next(AtCeiling(*ceiling) for ceiling in exceeded.values() if ceiling)


def min_charges(federation: Federation, demand: Demand) -> dict[tuple[str, int], Amounts]:
    """Returns the least that the job would be charged, for each model and worker count that could hold it."""
    options = federation.cached(options_for, demand)
    charges = {}
    for variant in options.spanning:
        charge = charges[variant.model, variant.workers] = _min_charge(variant, demand)
        charge["spine_gbps"] = variant.spine_mbps
    for variant in options.local:
        charges[variant.model, variant.workers] = _min_charge(variant, demand)
    return charges


def _min_charge(variant: Variant, demand: Demand) -> Amounts:
    profiles = [
        kind.profile for site in variant.sites for kind in site.cluster.types if accepts(site.shape, kind)
    ]
    smallest = min(profiles, key=lambda profile: profile.hbm_gib)
    charge = gpu_amounts(smallest, demand.gpus)
    for each in demand.sets or [SetDemand(variant.workers, 0, demand.host)]:
        add(charge, host_amounts(each.host, each.workers))
    if demand.sole_tenant:
        charge = ExclusiveCharge(charge)
        charge.smallest_node = min(profiles, key=lambda profile: (profile.wiring.gpus, profile.hbm_gib))
    return charge


class FloorClaim(Struct, frozen=True):
    """A waiting job, as its tenant's floor would protect it."""

    demand: Demand  # at the largest size that the floor covers, and in only the variants that it covers
    models: tuple[str, ...] | None  # of those variants


def floor_claim(state: RegionState, account: Account, job: Job) -> FloorClaim | None:
    """Tests a waiting job against its tenant's floor. Returns None if no size of it fits."""
    if not account.floor:
        return None
    if len(job.sizes) == 1:
        return floor_claim_at(state, account, job, job.sizes[0])
    protection = state.tenancy.protection(account)
    for size in sizes_to_try(job.sizes, 0, job.spec.gpus):  # the hardware may hold it only when shrunk
        if charges := state.federation.cached(min_charges, resized(job.demand, size)):
            break
    # Only a guess, for another size may have other workers, and host resources go by the worker.
    covered = (protection.would_protect(job, size, charge) or 0 for charge in charges.values())
    for gpus in sizes_to_try(job.sizes, 0, max([job.sizes[0], *covered])):
        if claim := floor_claim_at(state, account, job, gpus):
            return claim
    return None


def floor_claim_at(state: RegionState, account: Account, job: Job, gpus: int) -> FloorClaim | None:
    protection, demand = state.tenancy.protection(account), resized(job.demand, gpus)
    charges = state.federation.cached(min_charges, demand)
    outside = tuple(
        key for key, charge in charges.items() if protection.would_protect(job, gpus, charge) != gpus
    )
    if len(outside) == len(charges):
        return None
    models = tuple(dict.fromkeys(key[0] for key in charges if key not in outside))
    inside = replace(demand, excluded_variants=outside) if outside else demand
    return FloorClaim(inside, models if gpus else None)
