"""node_exporter's InfiniBand metrics, which cover RoCE too."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from spanloom_edge.core.health.readings import Reading, Signal
from spanloom_edge.probes.metrics import NodeOf, Sample, values_of

_STATE = "node_infiniband_state_id"
_ACTIVE = 4
_COUNTERS = {
    "node_infiniband_link_downed_total": Signal.LINK_DOWNS,
    "node_infiniband_port_errors_received_total": Signal.RECEIVE_ERRORS,
}

NAMES = r"node_infiniband_\w+"
JUDGED = "|".join((_STATE, *_COUNTERS))
LABELS = ("device", "port")


def readings(samples: Iterable[Sample], node_of: NodeOf) -> Iterator[Reading]:
    """One active port is enough, since a second is often left uncabled."""
    nics: defaultdict[tuple[str | None, str], list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.name.startswith("node_infiniband_") and sample.labels.get("device"):
            nics[node_of(sample.labels), sample.labels["device"]].append(sample)
    for (node, name), rows in nics.items():
        values = values_of(rows, _COUNTERS.get)
        states = [row for row in rows if row.name == _STATE]
        is_active = any(state.value == _ACTIVE for state in states)
        if is_active or (states and all(state.is_usable for state in states)):
            values[Signal.PORT_ACTIVE] = is_active
        yield Reading(node, name, values, usable=bool(values))
