"""One checker for each property. Each raises ViolationError if its property does not hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from spanloom_gateway.audit.verify import Invariants
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.gpu_time import gpu_time_report
from spanloom_gateway.core.queries.jobs import job_page, job_record
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slice_pool import gpu_masks, lies_within
from spanloom_gateway.core.state.slices import slice_of
from spanloom_gateway.fold.fold import Event, Fold
from spanloom_schemas.log.decisions import GangAborted, GangStopped
from spanloom_schemas.log.gang import AttemptId, SpineHold
from spanloom_schemas.log.records import Entry
from spanloom_sim.faults.environment import Machines
from spanloom_sim.faults.fabric_driver import FabricDriver
from spanloom_sim.faults.job_rules import JobRules
from spanloom_sim.faults.scenario import CANNOT_RUN, CEILINGS


class ViolationError(Exception):
    pass


def no_double_booking(machines: Machines) -> None:
    """Checks that no two workers run on one GPU. Slices' own holds are left to `audit_and_replay_agree`."""
    parts = (part for part in machines.running.values() if not part.gang.is_slice)
    users = Counter(gpu for part in parts for gpu in part.gpus)
    if shared := [gpu for gpu, count in users.items() if count > 1]:
        raise ViolationError(f"double booking: two workers run on {min(shared)}")


def no_two_live_attempts(machines: Machines) -> None:
    """Checks that no job runs twice at once, and that no attempt is started twice."""
    live: dict[tuple[str, int], AttemptId] = {}
    for (attempt, _), workers in machines.accounted_for().items():
        # A restored log numbers its replicas again, so across a restore one name is two replicas.
        job = attempt.job, attempt.incarnation if workers.gang.serving else 0
        if not workers.gang.is_slice and live.setdefault(job, attempt) != attempt:
            raise ViolationError(f"two live attempts: {live[job]} and {attempt}")
    if machines.starts and machines.starts.count(machines.starts[-1]) > 1:
        raise ViolationError(f"two live attempts: {machines.starts[-1]} was started twice")


def no_passed_ceiling(machines: Machines, incarnation: int) -> None:
    """Checks the tenants' ceilings. Runs from before a restore are left out: the log may have lost them."""
    counted = [
        part for (attempt, _), part in machines.accounted_for().items() if attempt.incarnation == incarnation
    ]
    for tenant, ceiling in CEILINGS.items():
        gpus = {gpu for part in counted if part.gang.tenant == tenant for gpu in part.gpus}
        if len(gpus) > ceiling:
            raise ViolationError(f"passed ceiling: {tenant} runs on {len(gpus)} GPUs")


def jobs_stay_in_their_slice(state: RegionState, machines: Machines) -> None:
    """Checks that a slice's jobs run only on GPUs held for the slice, and that those stay booked."""
    for (attempt, _), workers in machines.running.items():
        name = workers.gang.slice
        if name and not any(workers.gpus <= held for held in machines.slice_gpus[name]):
            raise ViolationError(f"outside its slice: {attempt} runs on {sorted(workers.gpus)}")
    for inner in state.attempts.values():
        if inner.is_displaced and inner.run is None:
            continue  # its slice may have gone between the search and the record, and it will never start
        if (parent := slice_of(inner.job)) and (clusters := inner.footprint.nodes.keys()):
            backing = parent.backing
            is_booked = backing is not None and clusters <= backing.footprint.nodes.keys()
            if not (backing and is_booked and lies_within(inner.placement, gpu_masks(backing.placement))):
                raise ViolationError(f"outside its slice: {inner.id} holds GPUs that its slice does not")


def no_port_or_key_twice(driver: FabricDriver) -> None:
    ports = Counter(
        port for circuit in driver.circuits for port in zip(circuit.between, circuit.ports, strict=True)
    )
    keys = Counter(partition.key for partition in driver.partitions)
    if twice := [name for name, count in (*ports.items(), *keys.items()) if count > 1]:
        raise ViolationError(f"port or key used twice: {twice[0]}")


def circuits_carry_the_traffic(
    driver: FabricDriver, machines: Machines, spines: Mapping[AttemptId, tuple[SpineHold, ...]]
) -> None:
    """Checks that each gang that runs in several clusters has working circuits for its bandwidth."""
    running = (attempt for (attempt, _), part in machines.accounted_for().items() if not part.gang.slice)
    needed_gbps = defaultdict[tuple[str, str], float](float)
    for attempt, parts in Counter(running).items():
        for hold in spines[attempt] if parts > 1 else ():
            needed_gbps[hold.between] += hold.gbps
    working_gbps = driver.working_gbps()
    for between, gbps in needed_gbps.items():
        if gbps > working_gbps[between]:
            raise ViolationError(
                f"too few circuits: {between} carries {working_gbps[between]} of {gbps} Gb/s"
            )


def slices_keep_their_keys(driver: FabricDriver, machines: Machines) -> None:
    """Checks that the nodes of a job in a slice are in the slice's partition."""
    for (attempt, _), workers in machines.accounted_for().items():
        gang = workers.gang
        if gang.slice and not gang.is_slice:
            admitted = {
                node
                for partition in driver.partitions
                if (partition.slice, partition.key) == (gang.slice, gang.partition_key)
                for members in partition.members
                for node in members.nodes
            }
            if not admitted.issuperset(gang.placed.nodes):
                raise ViolationError(f"outside its partition: {attempt}, with key {gang.partition_key}")


class PartialGangs:
    """Checks that no gang runs in part for longer than `max_s`, once the faults have ended."""

    def __init__(self, max_s: float) -> None:
        self._max_s = max_s
        self._since_s: dict[AttemptId, float] = {}

    def check(self, machines: Machines, now_s: float) -> None:
        finished = {
            key: workers for key, (workers, outcome) in machines.ended.items() if outcome == "finished"
        }
        present = Counter[AttemptId]()
        for (attempt, _), workers in (machines.running | finished).items():
            present[attempt] += len(workers.gang.placed.workers)
        partial = [
            attempt for (attempt, _), part in machines.running.items() if present[attempt] < part.gang.workers
        ]
        self._since_s = {attempt: self._since_s.get(attempt, now_s) for attempt in partial}
        for attempt, since_s in self._since_s.items():
            if now_s - since_s > self._max_s:
                raise ViolationError(f"partial gang: {attempt} has run in part since {since_s:.0f} s")


def no_leaked_reservation(state: RegionState, machines: Machines, driver: FabricDriver) -> None:
    """Checks that nothing is held or running, once every job has ended."""
    all_nodes = (node for cluster in state.clusters.values() for node in cluster.nodes.values())
    nodes = [node.name for node in all_nodes if node.held or node.unknown or node.in_maintenance]
    links = [link.between for link in state.federation.spine.links.values() if link.reserved_mbps]
    fabric = [*state.fabric.circuits, *state.fabric.partitions, *driver.circuits, *driver.partitions]
    leaks = [*nodes, *links, *fabric, *state.tenancy.root.used, *state.reservations.by_key, *machines.running]
    if leaks := [*leaks, *state.calendar]:
        raise ViolationError(f"leaked reservation: {leaks}")


def no_eviction_in_vain(state: RegionState, event: Event) -> None:
    """Checks that nothing is stopped for a job that cannot run, unless an edge has failed to answer."""
    is_in_vain = isinstance(event, GangStopped | GangAborted) and event.preempted_by == CANNOT_RUN
    if is_in_vain and all(until_s <= state.now_s for until_s in state.vetting.unasked_until_s.values()):
        raise ViolationError(f"eviction in vain: {event}")


def audit_and_replay_agree(entries: list[Entry], live: Iterable[Fold]) -> None:
    """Checks `JobRules`, the invariants of `audit verify`, and that a replay gives each gateway's state."""
    replayed = Fold()
    invariants, rules = Invariants(replayed), JobRules()
    for fold in sorted(live, key=lambda fold: fold.sequence):
        for entry in entries[replayed.sequence : fold.sequence]:
            breaches: list[str] = []
            for event in (events := replayed.admit(entry)):
                evolve(replayed.state, event)
                no_eviction_in_vain(replayed.state, event)
                if breach := invariants.breach_by(event):
                    raise ViolationError(f"record {entry.sequence} fails the audit: {breach}")
                breaches += rules.after_event(replayed.state, event)
            breaches += rules.after_record(replayed.state, events) if entry.holds_decisions else ()
            if breaches:
                raise ViolationError(f"{breaches[0]}, in record {entry.sequence}")
        if fold.sequence and _api_views(replayed.state) != _api_views(fold.state):
            raise ViolationError(f"replay differs from a live state at record {fold.sequence}")


def _api_views(state: RegionState) -> object:
    jobs = job_page(state, limit=len(state.jobs) + 1)
    return jobs, region_view(state), tenant_tree(state), gpu_time_report(state)


def progress(state: RegionState, acknowledged: Iterable[str]) -> None:
    """Checks that every acknowledged job is in the state and has ended, long after the faults have."""
    if lost := sorted(name for name in acknowledged if name not in state.jobs):
        raise ViolationError(f"no progress: {lost[0]} is lost")
    for job in reversed(state.jobs.by_age):
        if job.outcome is None or job.attempt is not None:
            record = job_record(state, job.id)
            raise ViolationError(f"no progress: {job.id} is {record.state}: {record.reason}")
