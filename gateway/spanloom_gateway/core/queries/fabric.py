"""The switches and their circuits, as the API gives them."""

from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.region import CircuitView, FabricView, SwitchView
from spanloom_schemas.spec.region import Switch


def fabric_view(state: RegionState) -> FabricView | None:
    fabric, config = state.fabric, state.config
    if not (fabric.is_configured or fabric.confirmed < fabric.version):
        return None
    failure = fabric.failure.message if fabric.failure else None
    switches = [_switch_view(state, switch) for switch in config.switches]
    return FabricView(fabric.version, fabric.confirmed, failure, switches, len(fabric.partitions))


def _switch_view(state: RegionState, switch: Switch) -> SwitchView:
    ports = [each for each in state.federation.spine.ports if each.switch == switch.name]
    circuits = [
        CircuitView(circuit.between, circuit.ports, confirmed=since <= state.fabric.confirmed)
        for circuit, since in sorted(state.fabric.circuits.items())
        if circuit.switch == switch.name
    ]
    return SwitchView(
        name=switch.name,
        port_gbps=switch.port_gbps,
        ports={each.end: each.count for each in ports},
        free_ports={each.end: max(each.count - each.used, 0) for each in ports},
        circuits=circuits,
    )
