"""A waiting job that looks for victims."""

from msgspec import Struct

from spanloom_gateway.core.booking import least_charges
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.fairness.accounts import Account
from spanloom_gateway.core.fairness.resources import Amounts
from spanloom_gateway.core.job import Job
from spanloom_gateway.core.state import RegionState


class Claimant(Struct, frozen=True):
    job: Job
    account: Account
    charge: Amounts  # the least that it would be charged
    fits_floor: bool


def claimant_of(state: RegionState, job: Job, demand: Demand, fits_floor: bool) -> Claimant | None:
    """None if the hardware could never hold this demand."""
    charges = state.federation.cached(least_charges, demand)
    least = next(iter(charges.values()), None)
    return None if least is None else Claimant(job, state.accounts[job.tenant], least, fits_floor)
