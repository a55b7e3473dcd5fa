import msgspec
import pytest

from spanloom_edge.core.inventory import report_hardware
from spanloom_schemas.log.observations import InventoryReported, SpineReported
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory, NodeGroup, SpineLink
from tests.support.edge_parts import INVENTORY


def nodes(inventory):
    return [
        (name, inventory.profiles[group.profile], group.path)
        for group in inventory.groups
        for name in group.names
    ]


@pytest.mark.parametrize("inventory", [INVENTORY, Inventory((), {}, ())])
def test_a_small_or_empty_inventory_is_one_chunk_and_the_spine_comes_last(inventory):
    links = (SpineLink("b", 400),)
    reports = report_hardware("a", ClusterHardware(inventory, links))
    assert reports == [InventoryReported("a", inventory), SpineReported("a", links)]


@pytest.mark.parametrize("per_group", [1, 131072])
def test_the_largest_cluster_is_cut_into_messages_and_loses_nothing(per_group):
    names = [f"{index:é>120}" for index in range(131072)]
    groups = tuple(
        NodeGroup(tuple(names[at : at + per_group]), ("green", "red")[at % 2], (f"r{at}",))
        for at in range(0, len(names), per_group)
    )
    inventory = Inventory(("rack",), INVENTORY.profiles, groups)
    *chunks, _ = report_hardware("a", ClusterHardware(inventory))
    assert max(len(msgspec.json.encode(chunk)) for chunk in chunks) < 0.9 * MAX_MESSAGE_BYTES
    assert [(chunk.chunk, chunk.chunks) for chunk in chunks] == [(i, len(chunks)) for i in range(len(chunks))]
    assert [node for chunk in chunks for node in nodes(chunk.inventory)] == nodes(inventory)
