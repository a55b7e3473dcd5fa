"""The price of a command: the jobs that the real scheduler stops after it, and the work that they lose."""

from math import inf

from spanloom_gateway.core.commands import Cancel, Change, Drain, Schedule
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.scheduler.nomination import dry_run
from spanloom_gateway.core.decide.transaction import Postponement
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.gpu_time import kill_cost, stop_cost
from spanloom_gateway.core.queries.region import drain_view
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.gpu_time import StopCost
from spanloom_schemas.api.prices import AffectedJob, Price, StoppedJob
from spanloom_schemas.log.decisions import GangStopped
from spanloom_schemas.log.gang import AttemptId

_MAX_LISTED = 100
_MAX_ROUNDS = 256
_FREE = StopCost(0, 0, False)


def play_out(scratch: RegionState, command: Cancel | Change | Drain, now_s: float, reader: Reader) -> Price:
    """Applies the command to a state that will be thrown away, and returns its price. Raises RefusedError."""
    memory = LeaderMemory()
    scratch.vetting.unasked_until_s = dict.fromkeys(scratch.config.clusters, inf)  # as if every edge accepted
    _settle(scratch, memory, now_s)  # what is due anyway is not the command's doing
    runs = [gang for gang in scratch.attempts.values() if _runs(gang)]
    # Taken first, since a run's end settles its account.
    costs = {gang: _costs(scratch, gang, now_s) for gang in runs}
    waiting = [job for job in scratch.jobs.by_age if _is_waiting(job) and reader.sees(job.tenant)]

    for event in decide(scratch, command, now_s):
        evolve(scratch, event)
    given_grace = _settle(scratch, memory, now_s)

    later = _put_off(scratch, scratch.job(command.job), now_s) if isinstance(command, Change) else {}
    ended = [gang for gang in runs if gang in later or not (_runs(gang) or _is_slice_that_goes_on(gang.job))]
    stopped = [
        StoppedJob(
            job.id, job.spec.name, job.tenant, gang.gpus, may_save, costs[gang][may_save], later.get(gang)
        )
        for gang in ended
        for job, may_save in [(gang.job, gang.id in given_grace or gang in later)]
        if reader.sees(job.tenant)
    ]
    stopped.sort(key=lambda each: -each.cost.redone - each.cost.overhead)
    staying = _staying(scratch, command.cluster, reader) if isinstance(command, Drain) else []
    return Price(
        stopped=stopped[:_MAX_LISTED],
        stopped_jobs=len(stopped),
        cost=_total([each.cost for each in stopped]),
        hidden_jobs=len(ended) - len(stopped),
        dropped_jobs=sum(job.outcome is not None or _has_lost_its_slice(job) for job in waiting),
        staying=staying[:_MAX_LISTED],
        staying_jobs=len(staying),
    )


def _settle(state: RegionState, memory: LeaderMemory, now_s: float) -> set[AttemptId]:
    """Runs rounds until the next step is an edge's. Returns the gangs that were given time to save."""
    given_grace = set()
    for _ in range(_MAX_ROUNDS):
        if not (events := decide(state, Schedule(), now_s, memory)):
            break
        for event in events:
            evolve(state, event)
            if isinstance(event, GangStopped) and event.save_by_s is not None:
                given_grace.add(event.attempt)
    return given_grace


def _put_off(state: RegionState, job: Job, now_s: float) -> dict[Attempt, float]:
    """Returns the gangs that a waiting job would stop once that pays, and when it is expected to."""
    found = dry_run(state, job, now_s) if job in state.queue.bucket_of else None
    if isinstance(found, Postponement) and found.pays_at_s < inf:
        return dict.fromkeys(found.victims, found.pays_at_s)
    return {}


def _costs(state: RegionState, gang: Attempt, now_s: float) -> dict[bool, StopCost]:
    """Returns what its stop costs with time to save, and without. A slice's jobs are priced one by one."""
    if gang.job.spec.kind == "slice":
        return {True: _FREE, False: _FREE}
    return {True: stop_cost(state, gang, now_s), False: kill_cost(state, gang, now_s)}


def _runs(gang: Attempt) -> bool:
    return gang.phase is Phase.COMMITTED


def _is_slice_that_goes_on(job: Job) -> bool:
    """A slice that is resized or moved stops only the jobs on the GPUs that it gives up."""
    return job.spec.kind == "slice" and job.successor is not None


def _has_lost_its_slice(job: Job) -> bool:
    """The jobs that wait in a large slice are cancelled some time after it."""
    return job.membership.slice is not None and job.membership.slice.outcome is not None


def _is_waiting(job: Job) -> bool:
    is_group = job.spec.kind == "service" or job.spec.array
    return job.outcome is None and not is_group and not (job.attempt and job.attempt.run)


def _staying(state: RegionState, cluster: str, reader: Reader) -> list[AffectedJob]:
    jobs = (state.jobs[each.id] for each in drain_view(state, cluster, reader).jobs)
    return [
        AffectedJob(job.id, job.spec.name, job.tenant, job.attempt.gpus)
        for job in jobs
        if job.attempt and _runs(job.attempt)
    ]


def _total(costs: list[StopCost]) -> StopCost:
    redone, overhead = sum(cost.redone for cost in costs), sum(cost.overhead for cost in costs)
    return StopCost(round(redone, 6), round(overhead, 6), any(cost.is_upper_bound for cost in costs))
