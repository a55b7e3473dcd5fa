"""Tracks the health of a cluster's nodes: takes readings, and returns the changes that the log lacks."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from spanloom_edge.core.health.node import NodeHealth, Verdicts
from spanloom_edge.core.health.readings import Device, Reading
from spanloom_edge.core.health.rules import HEALTHY, Verdict
from spanloom_schemas.errors import InputError, count, describe_unknown
from spanloom_schemas.log.observations import HealthChanged, NicHealthChanged
from spanloom_schemas.spec.hardware import Health, Inventory
from spanloom_schemas.spec.telemetry import Telemetry
from spanloom_schemas.wire.assignments import Gang
from spanloom_schemas.wire.monitor import DeviceView

HealthEvent = HealthChanged | NicHealthChanged


class CrashedRun(Struct, frozen=True):
    """A part whose workers are gone after a crash, which the hardware may have caused."""

    gang: Gang
    began_s: float
    ended_s: float  # infinite until it is dated
    is_advisory: bool  # its workers may have had any GPUs of their nodes


class ClusterHealth:
    def __init__(self, cluster: str, telemetry: Telemetry) -> None:
        self.nodes: dict[str, NodeHealth] = {}
        self._cluster, self._rules, self._stale_after_s = cluster, telemetry.rules, telemetry.stale_after_s
        self._drained: set[str] = set()
        self._drain_limited: dict[str, None] = {}  # nodes that the drain limit keeps in use, oldest first

    def set_inventory(self, inventory: Inventory, now_s: float) -> None:
        """Follows a new inventory. A new or rewired node starts healthy until `reconcile` restores it."""
        before, self.nodes = self.nodes, {}
        for group in inventory.groups:
            wiring = inventory.profiles[group.profile].wiring
            for name in group.names:
                same = name in before and before[name].wiring == wiring
                self.nodes[name] = before[name] if same else NodeHealth(wiring, self._rules, now_s)
        kept = {name for name, node in self.nodes.items() if before.get(name) is node}
        self._drained &= kept
        self._drain_limited = {name: None for name in self._drain_limited if name in kept}

    def observe(self, source: str, readings: Iterable[Reading], now_s: float) -> list[HealthEvent]:
        """Records one read of a source, which has all that the source knows of each node in it."""
        by_node: dict[str, list[Reading]] = {}
        for reading in readings:
            if reading.node in self.nodes:
                by_node.setdefault(reading.node, []).append(reading)
        return self._report(
            name for name, own in by_node.items() if self.nodes[name].observe_read(source, own, now_s)
        )

    def observe_kernel(self, name: str, logged: Iterable[Reading], now_s: float) -> list[HealthEvent]:
        """Records a node's whole kernel log, which also clears the GPUs that it does not mention."""
        if (node := self.nodes.get(name)) is None:
            return []
        changes = [node.observe("kernel", reading, now_s) for reading in node.split_kernel_log(logged)]
        return self._report([name] if any(changes) else [])

    def fault_under(self, run: CrashedRun, since_s: float) -> Verdict:
        """Returns a fault that has begun on the run's devices since then, even one that the log lacks.

        The log never hears of a port that was down only briefly, nor of a fault beyond the drain limit.
        """
        gang = run.gang
        for name, at in zip(gang.placed.nodes, gang.placed.devices, strict=True):
            if node := self.nodes.get(name):
                gpus = range(node.wiring.gpus) if run.is_advisory else gang.devices[at].gpus
                nics = gang.devices[at].nics if gang.workers > 1 else ()
                if reason := node.fault_since((None, *gpus, *nics), since_s):
                    return Verdict("faulty", (f"node {name} had a fault: {reason}",))
        return HEALTHY

    def is_idle(self, gang: Gang, is_advisory: bool, now_s: float) -> bool:
        """Returns whether fresh readings show no work on any GPU that the part may be using."""
        fresh_since_s = now_s - self._stale_after_s
        for name, at in zip(gang.placed.nodes, gang.placed.devices, strict=True):
            if (node := self.nodes.get(name)) is None:
                return False
            for gpu in range(node.wiring.gpus) if is_advisory else gang.devices[at].gpus:
                if gpu not in node.devices or node.devices[gpu].idle_at_s < fresh_since_s:
                    return False
        return gang.gpus > 0

    def inject(
        self, name: str, device: Device, health: Health, actor: str, now_s: float
    ) -> list[HealthEvent]:
        self._node_with(name, device).inject(device, health, actor, now_s)
        return self._report([name])

    def repair(self, name: str, device: Device, now_s: float) -> list[HealthEvent]:
        """Clears an injected fault and any recovery delay. Problems that fresh readings show remain."""
        self._node_with(name, device).repair(device, now_s, now_s - self._stale_after_s)
        return self._report([name])

    def reconcile(self, logged: Iterable[HealthEvent], *, settled: bool) -> list[HealthEvent]:
        """Adopts verdicts logged before the edge restarted, and repeats those that the log has lost.

        `settled` means that the log has had time to store all that this process has reported.
        """
        in_log: dict[str, Verdicts] = {}
        for event in logged:
            node, key = (
                self.nodes.get(event.node),
                event.gpu if isinstance(event, HealthChanged) else event.nic,
            )
            if node is None or event.health == "unknown" or key not in node.devices:
                continue
            verdict = Verdict(event.health, event.reasons, event.since_s)
            in_log.setdefault(event.node, {})[key] = verdict
            if key not in node.known:
                node.adopt(key, verdict)
                node.reported[key] = verdict
                if verdict.drains and node.needs_draining:
                    self._drained.add(event.node)
        names = [name for name, node in self.nodes.items() if node.reported or name in in_log]
        if settled:
            for name in names:
                self.nodes[name].reported = in_log.get(name, {})
        return self._report(names)

    def stale_gpus(self, names: Iterable[str], now_s: float) -> Iterator[DeviceView]:
        """Yields the GPUs of these nodes that have no fresh reading, or the whole node if none has one."""
        for name in names:
            node, silent = self.nodes[name], dict[int | None, float]()
            for gpu in range(node.wiring.gpus):
                last_reading_s = node.devices[gpu].last_reading_s
                if last_reading_s is None or now_s - last_reading_s > self._stale_after_s:
                    silent[gpu] = node.watched_since_s if last_reading_s is None else last_reading_s
            if silent and len(silent) == node.wiring.gpus:
                silent = {None: max(silent.values())}
            for key, since_s in silent.items():
                yield DeviceView(self._cluster, name, key, None, "unknown", since_s, ("no usable reading",))

    def _node_with(self, name: str, device: Device) -> NodeHealth:
        if (node := self.nodes.get(name)) is None:
            raise InputError(describe_unknown("node", name, self.nodes))
        if isinstance(device, str) and device not in node.devices:
            raise InputError(describe_unknown("NIC", device, [nic.name for nic in node.wiring.nics]))
        if device not in node.devices:
            raise InputError(
                f"node {name} has no GPU {device}: it has {count(node.wiring.gpus, 'GPU')}, numbered from 0"
            )
        return node

    def _report(self, names: Iterable[str]) -> list[HealthEvent]:
        """Applies the drain limit, and returns the health changes of these nodes and of any newly drained."""
        due = dict.fromkeys(names)
        for name in due:
            needs_draining = self.nodes[name].needs_draining
            if not needs_draining:
                self._drained.discard(name)
            if needs_draining and name not in self._drained:
                self._drain_limited[name] = None
            else:
                self._drain_limited.pop(name, None)
        rules = self._rules
        limit = max(rules.most_drained_nodes, len(self.nodes) * rules.most_drained_percent // 100)
        while self._drain_limited and len(self._drained) < limit:
            name = next(iter(self._drain_limited))
            del self._drain_limited[name]
            self._drained.add(name)
            due[name] = None
        return [event for name in due for event in self._transitions(name)]

    def _transitions(self, name: str) -> Iterator[HealthEvent]:
        node = self.nodes[name]
        verdicts = node.verdicts(drain_limited=name in self._drain_limited)
        reported, node.reported = node.reported, verdicts
        for key in (*(nic.name for nic in node.wiring.nics), None, *range(node.wiring.gpus)):
            verdict = verdicts.get(key, HEALTHY)
            if verdict.health == reported.get(key, HEALTHY).health:
                continue
            node.known.add(key)
            if isinstance(key, str):
                yield NicHealthChanged(
                    self._cluster, name, key, verdict.health, verdict.reasons, verdict.since_s
                )
            else:
                yield HealthChanged(
                    self._cluster, name, verdict.health, key, verdict.reasons, verdict.since_s
                )
            if key is None:
                reported = {}  # the node's event replaced its GPUs' verdicts, so they are said again
