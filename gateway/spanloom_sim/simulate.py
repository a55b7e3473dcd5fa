"""Simulates a scenario, and answers a dry run without a server."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf

from msgspec.structs import replace

from spanloom_gateway.core.commands import AddEntry, Cancel, Change, RefusedError, Submit
from spanloom_gateway.core.evolve.gpu_time import restarted
from spanloom_gateway.core.queries.explain import plan
from spanloom_gateway.core.queries.gpu_time import gpu_time_report
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.gpu_time import GpuTimeReport
from spanloom_schemas.api.jobs import JobRecord, Plan
from spanloom_schemas.api.simulation import SimulationResult
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.observations import HealthChanged, SpineReported
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobChange, JobSpec
from spanloom_schemas.spec.region import DEFAULT_TENANT, Region
from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent, ScenarioJob
from spanloom_sim.measures import TimedSearch, summarise, with_speeds
from spanloom_sim.world import ACTOR, World

_NOT_SUBMITTED = Reason("not_submitted", "the scenario ends before the job arrives")
_GC_THRESHOLDS = (10_000, 0, 2**31 - 1)  # only the young generations


@contextmanager
def _gateway_gc_threshold() -> Iterator[None]:
    """Collects garbage as a gateway does. By default, timed searches would meet 30 times as many passes."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*_GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_gateway_gc_threshold()
def simulate(scenario: Scenario, on_time: Callable[[float], None] = lambda _: None) -> SimulationResult:
    """Plays a scenario and returns its jobs' records and a summary. `on_time` is told the virtual time."""
    search = TimedSearch()
    world = World(scenario.region, search, scenario.speed)
    # The log shows the restarts only of jobs that poll or report.
    world.state.ledger.restart_s = lambda job: world.workload.restart_s(job.id)
    world.state.ledger.next_reading_s = inf  # no report shows the history
    player = ScenarioPlayer(world, scenario)
    world.run_until(scenario.until_s, on_time)
    records = player.records()
    gpus = world.state.federation.gpus_by_model().total()
    gpu_time = _final_gpu_time(world.state, scenario.until_s)
    result = SimulationResult(records, summarise(records, search, gpu_time, gpus, scenario.until_s))
    return with_speeds(result, world.speeds, scenario.until_s) if world.speeds else result


def _final_gpu_time(state: RegionState, until_s: float) -> GpuTimeReport:
    state.ledger.advance(until_s)
    for attempt in state.attempts.values():
        restarted(state, attempt)
    return gpu_time_report(state)


def plan_offline(region: Region, spec: JobSpec) -> Plan:
    """Returns the plan for a job in an idle region."""
    return plan(World(region).state, spec, 0)


class ScenarioPlayer:
    """Schedules a scenario's jobs and events on a world's clock. A job's name serves as its id."""

    def __init__(self, world: World, scenario: Scenario) -> None:
        self._world = world
        self._entries = scenario.jobs
        self._refusals: dict[str, Reason] = {}
        self._links = {
            cluster: {link.peer: link for link in hardware.links}
            for cluster, hardware in scenario.region.hardware.items()
        }
        for entry in scenario.jobs:
            world.clock.at(entry.at_s, partial(self._submit, entry))
        for event in scenario.events:
            world.clock.at(event.at_s, partial(self._apply_event, event))

    def records(self) -> list[JobRecord]:
        """Returns the records in the scenario's order, with an array's or a service's members after it."""
        state, admitted = self._world.state, defaultdict[str, list[JobRecord]](list)
        for record in job_page(state, limit=len(state.jobs)).jobs:
            admitted[record.service or record.array or record.id].append(record)
        return [
            record
            for entry in self._entries
            for record in admitted[entry.job.name] or [self._unadmitted_record(entry)]
        ]

    def _submit(self, entry: ScenarioJob) -> None:
        name = entry.job.name
        self._world.workload.add(name, entry)
        try:
            self._world.command(Submit(entry.user or ACTOR, name, entry.job))
        except RefusedError as refusal:
            self._refusals[name] = refusal.reason

    def _apply_event(self, event: ScenarioEvent) -> None:
        if event.every_s is not None:
            repeat = replace(event, at_s=event.at_s + event.every_s)
            self._world.clock.at(repeat.at_s, partial(self._apply_event, repeat))
        if event.cluster and event.node and event.health:
            self._world.record(HealthChanged(event.cluster, event.node, event.health, event.gpu))
        elif event.cluster and event.crash:
            self._world.workload.crash_on(event.cluster, event.crash)
        elif event.spine:
            for cluster, peer in (event.spine, event.spine[::-1]):
                links = self._links[cluster]
                links[peer] = replace(links[peer], working_gbps=event.gbps)
                self._world.record(SpineReported(cluster, tuple(links.values())))
        elif event.calendar:
            try:
                self._world.command(AddEntry(ACTOR, event.calendar))
            except RefusedError as refusal:  # the rest of the scenario would answer another question
                cause = f"at {event.at_s:g} s the calendar refuses {event.calendar.name}: {refusal}"
                raise InputError(cause, place="events") from None
        elif event.hang:
            self._world.workload.hang(event.hang)
        elif name := event.cancel or event.scale or event.resize:
            change = JobChange(replicas=event.replicas, gpus=event.gpus)
            with suppress(RefusedError):  # it has ended or has not arrived, or could never have that size
                self._world.command(Cancel(ACTOR, name) if event.cancel else Change(ACTOR, name, change))

    def _unadmitted_record(self, entry: ScenarioJob) -> JobRecord:
        """Returns a record for a job that was refused, or that arrives after the scenario ends."""
        spec, refusal = entry.job, self._refusals.get(entry.job.name)
        return JobRecord(
            id=spec.name,
            name=spec.name,
            tenant=spec.tenant or DEFAULT_TENANT,
            job_class=spec.job_class,
            priority=spec.priority,
            gpus=spec.gpus,
            state="rejected" if refusal else "queued",
            reason=refusal or _NOT_SUBMITTED,
            submitted_s=entry.at_s,
            submitted_by=entry.user or ACTOR,
            runs=[],
            kind="array" if spec.array else spec.kind,
        )
