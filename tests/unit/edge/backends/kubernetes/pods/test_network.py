"""Services, NetworkPolicies, and what pods carry for them."""

import re

import pytest

from spanloom_edge.backends.kubernetes.pods import network
from spanloom_edge.backends.kubernetes.pods.builder import Manifests
from spanloom_schemas.log.observations import AddressesFound
from spanloom_schemas.spec.job import Readiness
from spanloom_schemas.wire.assignments import Serving, Step
from tests.support.edge_parts import attempt, gang, part


def serving(name="chat", path=None):
    return Serving(
        "id", name, 3, {"http": 8000, "admin-api": 9000}, Readiness(path, "admin-api", 0.2, 2.6, 4)
    )


def connected(worker, replica, **container):
    pod = {"metadata": {"labels": {}}, "spec": {"containers": [{"env": []} | container]}}
    pod = network.with_networking(Manifests(pod, None, None), gang(serving=replica), worker).pod
    return pod["metadata"]["labels"], pod["spec"]["containers"][0]


def test_any_names_become_distinct_dns_labels():
    names = ["chat", "Chat", "chat_", "7b", "8b", "模型", "模", "x" * 200, "x" * 201, "a.b", "a-b"]
    made = [network.service_name(serving(name)) for name in names]
    assert (made[0], len(set(made))) == ("chat-serve", len(names))
    assert all(re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name) for name in made)


@pytest.mark.parametrize(
    ("path", "check"),
    [(None, {"tcpSocket": {"port": 9000}}), ("/up", {"httpGet": {"port": 9000, "path": "/up"}})],
)
def test_the_leader_gets_the_probe_and_the_ports_over_its_templates(path, check):
    theirs = [{"containerPort": 8000}, {"name": "http", "containerPort": 80}, {"containerPort": 6379}]
    labels, container = connected(0, serving(path=path), ports=theirs, env=[{"name": "PORT", "value": "1"}])
    assert labels == {
        "spanloom.io/service": "chat",
        "spanloom.io/revision": "3",
        "spanloom.io/serving": "true",
    }
    assert container["readinessProbe"] == check | {
        "periodSeconds": 1,
        "timeoutSeconds": 3,
        "failureThreshold": 4,
    }
    assert [port["containerPort"] for port in container["ports"]] == [8000, 9000, 6379]
    assert [(each["name"], each["value"]) for each in container["env"] if "value" in each] == [
        ("SPANLOOM_PORT_HTTP", "8000"),
        ("SPANLOOM_PORT_ADMIN_API", "9000"),
        ("PORT", "8000"),
    ]


def test_the_other_workers_are_neither_selected_nor_probed():
    labels, container = connected(1, serving())
    assert ("spanloom.io/serving" in labels, "readinessProbe" in container) == (False, False)


def test_a_slices_attempts_share_one_policy_that_admits_single_addresses():
    own = gang(slice="lab", is_slice=True)
    parts = [
        part("lab", Step.RUN, own, peers=("10.1.0.7",)),
        part("lab", Step.HOLD, own, 2, peers=("10.1.0.7", "fd00::7")),
        part("member", Step.RUN, gang(slice="lab")),
        part("outsider", Step.RUN),
    ]
    (spec,) = network.desired_specs((each, "jobs") for each in parts).values()
    assert spec["ingress"][0]["from"] == [
        {"podSelector": {"matchLabels": {"spanloom.io/slice": "lab"}}},
        {"ipBlock": {"cidr": "10.1.0.7/32"}},
        {"ipBlock": {"cidr": "fd00::7/128"}},
    ]


def test_an_edge_cannot_report_a_range_as_an_address():
    with pytest.raises(ValueError, match="does not appear to be"):
        AddressesFound("a", attempt("j"), ("10.0.0.0/8",))
