"""One checker for each property. Each raises ViolationError."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from spanloom_gateway.audit.verify import Invariants
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.jobs import job_page, job_record
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slice_pool import gpu_masks, lies_within
from spanloom_gateway.core.state.slices import slice_of
from spanloom_gateway.fold.fold import Fold
from spanloom_schemas.log.gang import AttemptId, SpineHold
from spanloom_schemas.log.records import Entry
from spanloom_sim.faults.driver import Driver
from spanloom_sim.faults.machines import Machines
from spanloom_sim.faults.plot import CEILINGS


class ViolationError(Exception):
    pass


def no_double_booking(machines: Machines) -> None:
    """A slice has no workers, so it is a second holder only to the books: see `audit_and_replay_agree`."""
    workers = (each for each in machines.running.values() if not each.gang.is_slice)
    users = Counter(gpu for each in workers for gpu in each.gpus)
    if shared := [gpu for gpu, count in users.items() if count > 1]:
        raise ViolationError(f"double booking: two workers run on {min(shared)}")


def no_two_live_attempts(machines: Machines) -> None:
    live: dict[tuple[str, int], AttemptId] = {}
    for (attempt, _), workers in machines.accounted_for().items():
        # A restored log numbers its replicas again, so across a restore one name is two replicas.
        job = attempt.job, attempt.incarnation if workers.gang.serving else 0
        if not workers.gang.is_slice and live.setdefault(job, attempt) != attempt:
            raise ViolationError(f"two live attempts: {live[job]} and {attempt}")
    if machines.starts and machines.starts.count(machines.starts[-1]) > 1:
        raise ViolationError(f"two live attempts: {machines.starts[-1]} was started twice")


def no_passed_ceiling(machines: Machines, incarnation: int) -> None:
    """A restored log cannot charge the runs that it has lost."""
    counted = [
        each for (attempt, _), each in machines.accounted_for().items() if attempt.incarnation == incarnation
    ]
    for tenant, ceiling in CEILINGS.items():
        gpus = {gpu for each in counted if each.gang.tenant == tenant for gpu in each.gpus}
        if len(gpus) > ceiling:
            raise ViolationError(f"passed ceiling: {tenant} runs on {len(gpus)} GPUs")


def jobs_stay_in_their_slice(state: RegionState, machines: Machines) -> None:
    """They run only on GPUs that an edge has held for it, and it stays booked under them."""
    for (attempt, _), workers in machines.running.items():
        if workers.gang.slice and not any(
            workers.gpus <= held for held in machines.slice_gpus[workers.gang.slice]
        ):
            raise ViolationError(f"outside its slice: {attempt} runs on {sorted(workers.gpus)}")
    for inner in state.attempts.values():
        if inner.is_displaced and inner.run is None:
            continue  # its slice may have gone between the search and the record, and it will never start
        if (own := slice_of(inner.job)) and (clusters := inner.footprint.nodes.keys()):
            ground = own.backing
            is_booked = ground is not None and clusters <= ground.footprint.nodes.keys()
            if not (ground and is_booked and lies_within(inner.placement, gpu_masks(ground.placement))):
                raise ViolationError(f"outside its slice: {inner.id} holds GPUs that its slice does not")


def no_port_or_key_twice(driver: Driver) -> None:
    ports = Counter(port for each in driver.circuits for port in zip(each.between, each.ports, strict=True))
    keys = Counter(partition.key for partition in driver.partitions)
    if twice := [each for each, count in (*ports.items(), *keys.items()) if count > 1]:
        raise ViolationError(f"port or key used twice: {twice[0]}")


def circuits_carry_the_traffic(
    driver: Driver, machines: Machines, spines: Mapping[AttemptId, tuple[SpineHold, ...]]
) -> None:
    """No gang starts before its circuits work, and none loses one while it runs in two clusters."""
    running = (attempt for (attempt, _), each in machines.accounted_for().items() if not each.gang.slice)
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


def slices_keep_their_keys(driver: Driver, machines: Machines) -> None:
    for (attempt, _), workers in machines.accounted_for().items():
        gang = workers.gang
        if gang.slice and not gang.is_slice:
            own = (
                each
                for each in driver.partitions
                if (each.slice, each.key) == (gang.slice, gang.partition_key)
            )
            admitted = {node for each in own for members in each.members for node in members.nodes}
            if not admitted.issuperset(gang.placed.nodes):
                raise ViolationError(f"outside its partition: {attempt}, with key {gang.partition_key}")


class PartialGangs:
    """A gang may run in part only until its deadline, counted while the gateway and its edges can act."""

    def __init__(self, most_s: float) -> None:
        self._most_s = most_s
        self._since_s: dict[AttemptId, float] = {}

    def check(self, machines: Machines, now_s: float) -> None:
        finished = {
            key: workers for key, (workers, outcome) in machines.ended.items() if outcome == "finished"
        }
        present = Counter[AttemptId]()
        for (attempt, _), workers in (machines.running | finished).items():
            present[attempt] += len(workers.gang.placed.workers)
        partial = [
            attempt for (attempt, _), each in machines.running.items() if present[attempt] < each.gang.workers
        ]
        self._since_s = {attempt: self._since_s.get(attempt, now_s) for attempt in partial}
        for attempt, since_s in self._since_s.items():
            if now_s - since_s > self._most_s:
                raise ViolationError(f"partial gang: {attempt} has run in part since {since_s:.0f} s")


def no_leaked_reservation(state: RegionState, machines: Machines, driver: Driver) -> None:
    """For when every job has ended."""
    everywhere = (node for cluster in state.clusters.values() for node in cluster.nodes.values())
    nodes = [node.name for node in everywhere if node.held or node.unknown]
    links = [link.between for link in state.federation.spine.links.values() if link.reserved_mbps]
    fabric = [*state.fabric.circuits, *state.fabric.partitions, *driver.circuits, *driver.partitions]
    leaks = [
        *nodes,
        *links,
        *fabric,
        *state.tenancy.root.used,
        *state.reservations.by_key,
        *machines.running,
    ]
    if leaks:
        raise ViolationError(f"leaked reservation: {leaks}")


def audit_and_replay_agree(entries: list[Entry], live: Iterable[Fold]) -> None:
    """The log keeps the invariants of `audit verify`, and a replay of it gives each gateway's state."""
    replayed = Fold()
    invariants = Invariants(replayed)
    for fold in sorted(live, key=lambda each: each.sequence):
        for entry in entries[replayed.sequence : fold.sequence]:
            for event in replayed.admit(entry):
                evolve(replayed.state, event)
                if breach := invariants.breach_by(event):
                    raise ViolationError(f"record {entry.sequence} fails the audit: {breach}")
        if fold.sequence and _seen(replayed.state) != _seen(fold.state):
            raise ViolationError(f"replay differs from a live state at record {fold.sequence}")


def _seen(state: RegionState) -> object:
    return job_page(state, limit=len(state.jobs) + 1), region_view(state), tenant_tree(state)


def progress(state: RegionState, acknowledged: Iterable[str]) -> None:
    """For when the faults have long stopped."""
    if lost := sorted(name for name in acknowledged if name not in state.jobs):
        raise ViolationError(f"no progress: {lost[0]} is lost")
    for job in reversed(state.jobs.by_age):
        if job.outcome is None or job.attempt is not None:
            record = job_record(state, job.id)
            raise ViolationError(f"no progress: {job.id} is {record.state}: {record.reason}")
