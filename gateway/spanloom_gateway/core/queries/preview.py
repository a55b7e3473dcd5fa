"""The dry run of a change to the region's configuration."""

from math import inf

from spanloom_gateway.core.commands import Configure, Schedule
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.gpu_time import stop_cost
from spanloom_gateway.core.queries.tenants import floor_warnings
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.region import ChangeReport, Displaced
from spanloom_schemas.log.decisions import GangAborted, GangStopped
from spanloom_schemas.log.reasons import EVICTION_CODES
from spanloom_schemas.spec.region import RegionConfig

_REPORTED_CODES = {*EVICTION_CODES, "link_shrunk", "ceiling_lowered"}


def preview(state: RegionState, config: RegionConfig, now_s: float) -> ChangeReport:
    """Returns whom a new configuration would evict, by running one round on a copy of the state."""
    changes = decide(state, Configure("", config), now_s)
    if not changes:
        return ChangeReport(False, [], floor_warnings(state))
    copy = restore(save(state))
    evolve(copy, changes[0])
    copy.vetting.unasked_until_s = dict.fromkeys(config.clusters, inf)  # as if every edge accepted every job
    evicted = [
        Displaced(job.id, job.spec.name, job.tenant, event.reason.message, event.reason.code, cost)
        for event in decide(copy, Schedule(), now_s)
        if isinstance(event, GangStopped | GangAborted)
        and event.reason
        and event.reason.code in _REPORTED_CODES
        for gang in [state.attempts[event.attempt]]
        for job, cost in [(gang.job, stop_cost(state, gang, now_s))]
    ]
    return ChangeReport(True, evicted, floor_warnings(copy))
