"""Events about the calendar's entries."""

from spanloom_gateway.core.evolve.region import nodes_changed
from spanloom_gateway.core.state.calendar import Entry
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import EntryAdded, EntryBegan, EntryEnded, EntryMoved


def added(state: RegionState, event: EntryAdded) -> None:
    state.calendar[event.spec.name] = Entry(event, event.nodes, state.nodes_named(event.nodes))


def moved(state: RegionState, event: EntryMoved) -> None:
    if entry := state.calendar.get(event.name):
        entry.names, entry.nodes = event.nodes, state.nodes_named(event.nodes)


def began(state: RegionState, event: EntryBegan) -> None:
    if entry := state.calendar.get(event.name):
        entry.has_begun = True
        _update_maintenance(state, entry)


def ended(state: RegionState, event: EntryEnded) -> None:
    if entry := state.calendar.pop(event.name, None):
        _update_maintenance(state, entry)


def _update_maintenance(state: RegionState, entry: Entry) -> None:
    """Closes or opens the entry's nodes. One stays closed for as long as any entry has it out."""
    if not (entry.spec.maintenance and entry.has_begun):
        return
    active = [each for each in state.calendar.values() if each.spec.maintenance and each.has_begun]
    for node in entry.nodes:
        node.set_in_maintenance(any(node in each.nodes for each in active))
    nodes_changed(state, state.clusters[entry.spec.maintenance.cluster], entry.nodes)
