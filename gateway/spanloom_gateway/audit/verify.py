"""Checks an export with no server: its chain, and the promises that its decisions must keep."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable

from spanloom_gateway.core.state.fabric import Fabric
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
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
    """Gives the export's head, or raises BrokenLogError for its first bad record."""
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


_LEAST_NODES_SWEPT = 64


class Invariants:
    """Must be shown every event of the log, just after it is applied."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._holders: dict[Node, list[tuple[Attempt, int]]] = defaultdict(list)  # with masks of GPUs
        self._most_nodes = _LEAST_NODES_SWEPT
        self._working_mbps = Counter[Link]()
        # A link may shrink between a writer's reading and its record. A writer has read the record
        # before, so it is held to the most that the link has carried since that one.
        self._widest_mbps = Counter[Link]()
        self._last_was_decided = False
        self._sequence = 0

    def breach_by(self, event: Event) -> str | None:
        state = self._fold.state
        self._note_links(event)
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
            return self._booked_twice(attempt) or _left_slice(attempt, slice_)
        if event.replaces and (own := as_slice(attempt.job)) and own.had_all_of(attempt):
            return self._booked_twice(attempt) or self._overbooked(attempt)  # even above a lowered ceiling
        return self._booked_twice(attempt) or _passed_ceiling(state, attempt) or self._overbooked(attempt)

    def _note_links(self, event: Event) -> None:
        fold = self._fold
        if fold.sequence != self._sequence:
            if self._last_was_decided:
                self._widest_mbps = self._working_mbps
            self._sequence, self._last_was_decided = fold.sequence, fold.sequence == fold.fence
        if isinstance(event, SpineReported | RegionConfigured):
            links = fold.state.federation.spine.links.values()
            self._working_mbps = Counter({link: link.working_mbps for link in links})
            self._widest_mbps = self._widest_mbps | self._working_mbps

    def _booked_twice(self, attempt: Attempt) -> str | None:
        """Only a claim may share a GPU, and only with a gang that is leaving.

        A job in a slice holds the slice's own copies of nodes, so it meets only the slice's other jobs.
        """
        self._forget_idle_nodes()
        for holds in attempt.footprint.nodes.values():
            for node in set(holds.nodes):
                self._holders[node] = [each for each in self._still_on(node) if each[0] is not attempt]
            for node, gpus in holds:
                for other, taken in self._holders[node]:
                    if taken & gpus and not (attempt.phase is Phase.CLAIMED and other.is_leaving):
                        return (
                            f"it books GPU {min(members(taken & gpus))} of {node.name} in {node.cluster} "
                            f"for job {attempt.job.id}, but job {other.job.id} has it"
                        )
                self._holders[node].append((attempt, gpus))
        return None

    def _still_on(self, node: Node) -> list[tuple[Attempt, int]]:
        return [
            (each, gpus & _still_held(each, node))
            for each, gpus in self._holders[node]
            if node.cluster in each.footprint.nodes
        ]

    def _forget_idle_nodes(self) -> None:
        """Each slice brings new copies of nodes, which would otherwise keep it in memory for ever."""
        if len(self._holders) > self._most_nodes:
            busy = {node: holders for node in self._holders if (holders := self._still_on(node))}
            self._holders = defaultdict(list, busy)
            self._most_nodes = max(2 * len(busy), _LEAST_NODES_SWEPT)

    def _overbooked(self, attempt: Attempt) -> str | None:
        leaving = self._fold.state.attempts.leaving if attempt.phase is Phase.CLAIMED else ()
        for link in attempt.footprint.links.mbps:
            reserved = link.reserved_mbps - sum(other.footprint.links.mbps.get(link, 0) for other in leaving)
            if reserved > (capacity := self._widest_mbps[link]):
                return (
                    f"job {attempt.job.id} brings the link between {' and '.join(link.between)} to "
                    f"{from_milli(reserved)} Gb/s, but it carries {from_milli(capacity)}"
                )
        return None


def _still_held(attempt: Attempt, node: Node) -> int:
    """An aborted slice keeps only the GPUs under its jobs. Any other gang keeps a whole part, or none."""
    if as_slice(attempt.job) is None or attempt.phase is not Phase.ABORTED:
        return -1
    return sum(gpus for own, gpus in attempt.footprint.nodes[node.cluster] if own is node)


def _two_runs(job: Job) -> str | None:
    live = [run.attempt.number for run in job.runs if run.end_s is None]
    return f"job {job.id} starts attempt {live[-1]} while attempt {live[0]} runs" if live[1:] else None


def _left_slice(attempt: Attempt, own: Slice) -> str | None:
    """By the slice's last run, which may have ended between a writer's reading and its record."""
    if own.job.runs and lies_within(attempt.placement, gpu_masks(own.job.runs[-1].placement)):
        return None
    return f"job {attempt.job.id} is placed on GPUs that its slice, job {own.job.id}, does not hold"


def _port_or_key_twice(fabric: Fabric) -> str | None:
    ports = Counter(
        f"port {port} of {end} on switch {circuit.switch} is in two circuits"
        for circuit in fabric.circuits
        for end, port in zip(circuit.between, circuit.ports, strict=True)
    )
    keys = Counter(f"two slices have partition key {each.key:#06x}" for each, _ in fabric.partitions.values())
    return next((breach for breach, count in (ports + keys).items() if count > 1), None)


def _passed_ceiling(state: RegionState, attempt: Attempt) -> str | None:
    """A claim may count on what leaving gangs will give back."""
    for account in state.accounts[attempt.job.tenant].lineage:
        used = account.active if attempt.phase is Phase.CLAIMED else account.used
        for resource, ceiling in account.ceiling.items():
            if resource in attempt.charge and used.get(resource, 0) > ceiling:
                return (
                    f"job {attempt.job.id} brings tenant {account.path} to {from_milli(used[resource])} "
                    f"{resource}, above its ceiling of {from_milli(ceiling)}"
                )
    return None
