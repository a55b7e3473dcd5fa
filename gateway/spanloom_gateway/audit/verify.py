"""Verifies an export with no server: its hash chain, and the invariants that its decisions must keep."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable

from spanloom_gateway.core.state.fabric import Fabric
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import add
from spanloom_gateway.core.state.slice_pool import gpu_masks, lies_within
from spanloom_gateway.core.state.slices import Slice, as_slice, slice_of
from spanloom_gateway.core.topology.bits import members
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_gateway.fold.export import open_export
from spanloom_gateway.fold.fold import Event, Fold
from spanloom_gateway.fold.replay import Replay
from spanloom_schemas.log.chain import BrokenLogError, Head
from spanloom_schemas.log.decisions import ClaimCleared, GangCommitted, GangPlaced, RegionConfigured
from spanloom_schemas.log.fabric import CircuitsChanged, PartitionSet
from spanloom_schemas.log.observations import SpineReported
from spanloom_schemas.values import from_milli

_logger = logging.getLogger(__name__)


def verify(lines: Iterable[bytes], noted: Head | None = None) -> Head:
    """Returns the export's head. Raises BrokenLogError for its first bad record."""
    chain, entries = open_export(lines, noted)
    if start := chain.sequence:
        for _ in entries:
            pass
        _logger.warning("It begins at record %d, so only its hashes are checked.", start + 1)
        return chain.head
    replay = Replay(entries)
    invariants = Invariants(replay.fold)
    for event in replay.applied():
        if breach := invariants.breach_by(event):
            raise BrokenLogError(replay.fold.sequence, breach)
    return chain.head


_MIN_SWEEP_NODES = 64


class Invariants:
    """Checks that no decision double-books a GPU, port or key, or exceeds a link, slice or ceiling."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._bookings: dict[Node, list[tuple[Attempt, int]]] = defaultdict(list)  # with masks of GPUs
        self._sweep_above_nodes = _MIN_SWEEP_NODES
        self._working_mbps = Counter[Link]()
        # A link may shrink between a writer's reading and its record. A writer has read the record
        # before, so it is held to the link's peak capacity since that one.
        self._peak_mbps = Counter[Link]()
        self._last_was_decided = False
        self._sequence = 0

    def breach_by(self, event: Event) -> str | None:
        """Returns the invariant that the event broke, in words. Call it after applying every event."""
        state = self._fold.state
        self._track_links(event)
        if isinstance(event, CircuitsChanged | PartitionSet):
            return _port_or_key_twice(state.fabric)
        if not isinstance(event, GangPlaced | ClaimCleared | GangCommitted):
            return None
        if (attempt := state.attempts.get(event.attempt)) is None:
            return None
        if isinstance(event, GangCommitted):
            return _two_runs(attempt.job)
        if isinstance(event, ClaimCleared):
            return self._booked_twice(attempt)
        if slice_ := slice_of(attempt.job):  # its slice is charged, and holds the links
            return self._booked_twice(attempt) or _outside_slice(attempt, slice_)
        if event.replaces and (job_slice := as_slice(attempt.job)) and job_slice.had_all_of(attempt):
            return self._booked_twice(attempt) or self._overbooked(attempt)  # even above a lowered ceiling
        return self._booked_twice(attempt) or _over_ceiling(state, attempt) or self._overbooked(attempt)

    def _track_links(self, event: Event) -> None:
        fold = self._fold
        if fold.sequence != self._sequence:
            if self._last_was_decided:
                self._peak_mbps = self._working_mbps
            self._sequence, self._last_was_decided = fold.sequence, fold.sequence == fold.fence
        if isinstance(event, SpineReported | RegionConfigured):
            links = fold.state.federation.spine.links.values()
            self._working_mbps = Counter({link: link.working_mbps for link in links})
            self._peak_mbps = self._peak_mbps | self._working_mbps

    def _booked_twice(self, attempt: Attempt) -> str | None:
        """Checks that the attempt shares no GPU, except as a claim on a gang that is leaving.

        A job in a slice holds the slice's own copies of nodes, so it meets only the slice's other jobs.
        """
        self._forget_idle_nodes()
        for holds in attempt.footprint.nodes.values():
            for node in set(holds.nodes):
                self._bookings[node] = [pair for pair in self._bookings_on(node) if pair[0] is not attempt]
            for node, gpus in holds:
                for other, taken in self._bookings[node]:
                    if taken & gpus and not (attempt.phase is Phase.CLAIMED and other.is_leaving):
                        return (
                            f"it books GPU {min(members(taken & gpus))} of {node.name} in {node.cluster} "
                            f"for job {attempt.job.id}, but job {other.job.id} has it"
                        )
                self._bookings[node].append((attempt, gpus))
        return None

    def _bookings_on(self, node: Node) -> list[tuple[Attempt, int]]:
        return [
            (attempt, gpus & _still_held(attempt, node))
            for attempt, gpus in self._bookings[node]
            if node.cluster in attempt.footprint.nodes
        ]

    def _forget_idle_nodes(self) -> None:
        """Drops nodes without bookings, whose copies would otherwise keep ended slices in memory."""
        if len(self._bookings) > self._sweep_above_nodes:
            busy = {node: bookings for node in self._bookings if (bookings := self._bookings_on(node))}
            self._bookings = defaultdict(list, busy)
            self._sweep_above_nodes = max(2 * len(busy), _MIN_SWEEP_NODES)

    def _overbooked(self, attempt: Attempt) -> str | None:
        leaving = self._fold.state.attempts.leaving if attempt.phase is Phase.CLAIMED else ()
        for link in attempt.footprint.links.mbps:
            reserved = link.reserved_mbps - sum(other.footprint.links.mbps.get(link, 0) for other in leaving)
            if reserved > (capacity := self._peak_mbps[link]):
                return (
                    f"job {attempt.job.id} brings the link between {' and '.join(link.between)} to "
                    f"{from_milli(reserved)} Gb/s, but it carries {from_milli(capacity)}"
                )
        return None


def _still_held(attempt: Attempt, node: Node) -> int:
    """Returns a mask of what the attempt keeps: all, except that an aborted slice keeps its jobs' GPUs."""
    if as_slice(attempt.job) is None or attempt.phase is not Phase.ABORTED:
        return -1
    return sum(gpus for held_node, gpus in attempt.footprint.nodes[node.cluster] if held_node is node)


def _two_runs(job: Job) -> str | None:
    live = [run.attempt.number for run in job.runs if run.end_s is None]
    return f"job {job.id} starts attempt {live[-1]} while attempt {live[0]} runs" if live[1:] else None


def _outside_slice(attempt: Attempt, parent: Slice) -> str | None:
    """Checks that the attempt lies within its slice's last run, even if that run has just ended."""
    if parent.job.runs and lies_within(attempt.placement, gpu_masks(parent.job.runs[-1].placement)):
        return None
    return f"job {attempt.job.id} is placed on GPUs that its slice, job {parent.job.id}, does not hold"


def _port_or_key_twice(fabric: Fabric) -> str | None:
    ports = Counter(
        f"port {port} of {end} on switch {circuit.switch} is in two circuits"
        for circuit in fabric.circuits
        for end, port in zip(circuit.between, circuit.ports, strict=True)
    )
    keys = Counter(
        f"two slices have partition key {partition.key:#06x}" for partition, _ in fabric.partitions.values()
    )
    return next((breach for breach, count in (ports + keys).items() if count > 1), None)


def _over_ceiling(state: RegionState, attempt: Attempt) -> str | None:
    """Checks the attempt's tenants against their ceilings. A claim does not count leaving gangs.

    The idle GPUs on exclusive nodes are left out, since the first release did not charge for them.
    """
    is_claim = attempt.phase is Phase.CLAIMED
    for account in (branch for branch in state.accounts[attempt.job.tenant].lineage if branch.ceiling):
        used = dict(account.active if is_claim else account.used)
        for leaf in (state.tenancy.leaves[at] for at in members(account.leaves)):
            add(used, (leaf.active_nodes if is_claim else leaf.used_nodes).idle, -1)
        for resource, ceiling in account.ceiling.items():
            if resource in attempt.charge and used.get(resource, 0) > ceiling:
                return (
                    f"job {attempt.job.id} brings tenant {account.path} to {from_milli(used[resource])} "
                    f"{resource}, above its ceiling of {from_milli(ceiling)}"
                )
    return None
