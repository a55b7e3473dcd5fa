"""Keeps a change to the region's configuration from taking circuits that are in use."""

from collections import Counter
from itertools import combinations

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.spec.region import RegionConfig


def check_switches(state: RegionState, config: RegionConfig) -> None:
    """Raises RefusedError. A switch may gain ports at any time, and lose those that are idle."""
    spine = state.federation.spine
    joins = {
        between: (switch.name, switch.port_gbps)
        for switch in config.switches
        for between in combinations(sorted(switch.ports_by_end), 2)
    }
    for between, link in spine.links.items():
        if link.reserved_mbps and joins.get(between) != (
            link.switch and (link.switch.name, link.switch.port_gbps)
        ):
            raise RefusedError(
                "conflict",
                f"the link {' - '.join(between)} carries traffic, so how it is switched cannot change",
            )
    needed = Counter({(ports.switch, ports.end): ports.used for ports in spine.ports})
    for circuit in state.fabric.circuits:
        for end, port in zip(circuit.between, circuit.ports, strict=True):
            needed[circuit.switch, end] = max(needed[circuit.switch, end], port + 1)
    left = {(each.name, end): count for each in config.switches for end, count in each.ports_by_end.items()}
    for ports in spine.ports:
        key = (ports.switch, ports.end)
        if left.get(key, 0) < (least := min(needed[key], ports.count)):
            raise RefusedError(
                "conflict", f"circuits are in use, so {ports.end} must keep {least} ports on {ports.switch}"
            )
