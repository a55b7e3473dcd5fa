"""A job that looks for victims, with what the rules and the prices need to know of it."""

from msgspec import Struct

from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.resources import Amounts


class Preemptor(Struct, frozen=True):
    """A job that looks for victims, at one of its sizes."""

    job: Job
    account: Account
    gpus: int
    charge: Amounts  # the least that it would be charged
    fits_floor: bool
    is_recovering: bool
    waiting_since_s: float
    followers_gpus: int  # that the jobs just like it wait for
