import pytest

from spanloom_edge.monitor.names import node_named, nodes_by_address

ADDRESSES = {
    "n0": ("10.0.0.1", "fd00:0:0::A", "198.51.100.1"),
    "n1": ("10.0.0.2", "ip-10-0-0-2.internal", "198.51.100.1"),
}


@pytest.mark.parametrize(
    ("instance", "node"),
    [
        ("n1.example.org:9100", "n1"),
        ("10.0.0.1:9100", "n0"),
        ("10.0.0.2", "n1"),
        ("[fd00::a]:9100", "n0"),
        ("fd00::a", "n0"),
        ("ip-10-0-0-2.internal:9100", "n1"),
    ],
)
def test_a_node_is_known_by_its_name_or_any_address(instance, node):
    labels = {"Hostname": "exporter-x7k2", "instance": instance}
    assert node_named(("Hostname", "instance"), ADDRESSES, nodes_by_address(ADDRESSES), labels) == node


@pytest.mark.parametrize("instance", ["198.51.100.1:9100", "10.9.9.9:9100"])
def test_a_shared_or_strange_address_names_no_node(instance):
    known = {*ADDRESSES, "10"}
    assert node_named(("instance",), known, nodes_by_address(ADDRESSES), {"instance": instance}) == instance
