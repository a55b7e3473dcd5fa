"""A cluster's `network` in a region file."""

import json

import pytest

from spanloom.files.region import load_region
from spanloom_edge.core.inventory import report_hardware
from spanloom_schemas.errors import InputError


def load(tmp_path, network, **cluster):
    nodes = [{"names": f"{pod}[0-1]", "at": {"pod": pod}} for pod in "pq"]
    hall = {"name": "a", "levels": ["pod"], "profile": "hgx-h100", "nodes": nodes, "network": network}
    (tmp_path / "r.json").write_text(json.dumps({"region": "r", "clusters": [hall | cluster]}))
    return load_region(tmp_path / "r.json").hardware["a"]


def test_the_network_reaches_the_gateway_with_the_inventory(tmp_path):
    hardware = load(tmp_path, {"oversubscription": {"pod": 7}, "rails": "pod", "sharp": True})
    network = report_hardware("a", hardware)[0].inventory.network
    assert (network.oversubscription, network.rails, network.sharp) == ({"pod": 7}, "pod", True)


def dragonfly(*pairs):
    return {"dragonfly": {"link_gbps": 400, "pairs": [{"between": list(ends), "links": 2} for ends in pairs]}}


@pytest.mark.parametrize(
    ("network", "place", "cause"),
    [
        ({"oversubscription": {"pods": 7}}, "oversubscription.pods", "the nearest is 'pod'"),
        ({"oversubscription": {"pod": 0.14}}, "oversubscription.pod", "at least 1"),
        ({"rails": "rack"}, "rails", "unknown level 'rack'"),
        (dragonfly("px"), "dragonfly.pairs[0].between", "unknown pod 'x'"),
        (dragonfly("pp"), "dragonfly.pairs[0].between", "to itself"),
        (dragonfly("pq", "qp"), "dragonfly.pairs[1]", "already"),
        (dragonfly() | {"oversubscription": {"pod": 2}}, "dragonfly", "take the place"),
        ({"torus": {"shape": [2, 3], "link_gbps": 400}}, "torus.shape", "6 places, but the cluster lists 4"),
        ({"torus": {"shape": [1] * 6 + [4], "link_gbps": 400}}, "torus.shape", "at most 6"),
        ({"torus": {"shape": [4], "link_gbps": 400}, "sharp": True}, "torus", "no other key"),
    ],
)
def test_a_network_that_contradicts_its_cluster_is_refused(tmp_path, network, place, cause):
    with pytest.raises(InputError, match=cause) as caught:
        load(tmp_path, network)
    assert caught.value.place.endswith(f"clusters[0].network.{place}")


def test_a_network_needs_nodes(tmp_path):
    with pytest.raises(InputError, match="needs the cluster's `nodes`"):
        load(tmp_path, {"sharp": True}, nodes=[])
