"""The doctor's advice on kubelets and device classes, from an API server's canned answers."""

import json

import pytest
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.client.api import ApiError, Status
from spanloom_edge.backends.kubernetes.doctor.nodes import check_nodes
from spanloom_schemas.spec.edge import Advertise, EdgeConfig
from tests.support.node_objects import node, nvidia_gpu, resource_slice

CONFIG = EdgeConfig("west", "hall", Advertise("edge"))
SLICE = resource_slice([nvidia_gpu(0, 17), nvidia_gpu(1, 18)])


class Canned:
    """Answers by the last step of a path."""

    def __init__(self, **answers):
        self._answers = answers

    async def get(self, path, **query):
        answer = self._answers.get(path.rpartition("/")[2])
        if answer is None:
            raise ApiError(Status(404, "not found"))
        return json.dumps({"metadata": {}, "items": answer} if isinstance(answer, list) else answer).encode()


@pytest.mark.parametrize(
    ("kubelet", "slices", "verdict", "words"),
    [
        ({}, [], "warning", "on different sockets"),
        ({}, [SLICE], "ok", "is none"),
        ({"topologyManagerPolicy": "best-effort"}, [], "ok", "is best-effort"),
        ({"topologyManagerPolicy": "single-numa-node"}, [], "warning", "may reject"),
        ("nonsense", [], "unchecked", "cannot be read"),
    ],
)
async def test_one_kubelet_of_each_kind_is_judged(kubelet, slices, verdict, words):
    nodes = [node("n0"), node("n1", unschedulable=True)]
    api = Canned(nodes=nodes, resourceslices=slices, configz={"kubeletconfig": kubelet})
    (finding,) = (each for each in await check_nodes(api, CONFIG) if each.check == "kubelets")
    assert finding.verdict == verdict
    assert words in finding.message


@pytest.mark.parametrize(("classes", "failures"), [({}, 1), ({"gpu.nvidia.com": {}}, 0)])
async def test_claims_need_their_device_class(classes, failures):
    findings = await check_nodes(Canned(nodes=[node()], resourceslices=[SLICE], **classes), CONFIG)
    assert sum(each.verdict == "failed" and "DeviceClass" in each.message for each in findings) == failures


async def test_a_selector_that_matches_nothing_fails():
    (finding,) = await check_nodes(Canned(nodes=[]), CONFIG)
    assert (finding.verdict, finding.remedy) == ("failed", "check `node_selector`")


async def warnings(config=CONFIG, **answers):
    return [
        each.message for each in await check_nodes(Canned(**answers), config) if each.verdict == "warning"
    ]


async def test_only_a_taint_that_gpu_pods_do_not_tolerate_protects_a_slice():
    def tainted(name, key):
        return node(name, taints=[{"key": key, "effect": "NoSchedule"}])

    said = await warnings(nodes=[node("bare"), tainted("usual", "nvidia.com/gpu"), tainted("kept", "pool")])
    assert any(message.startswith("bare, usual: No taint keeps other pods off") for message in said)


async def test_an_edge_that_only_observes_is_given_as_the_reason_that_the_gateway_gives():
    said = await warnings(nodes=[node("n0"), node("n1", unschedulable=True)])
    assert {"n0: Takes no new work: its edge only observes.", "n1: Takes no new work: it is cordoned."} <= {
        *said
    }


@pytest.mark.parametrize(("level", "is_warned"), [("baseline", True), ("privileged", False)])
async def test_a_namespace_in_which_rdma_cannot_pin_memory_is_named(level, is_warned):
    jobs = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}}
    config, rdma = replace(CONFIG, mode="active", namespaces={"*": "jobs"}), node(resources={"rdma/ib": 1})
    assert (
        any("in jobs do not get IPC_LOCK" in each for each in await warnings(config, nodes=[rdma], jobs=jobs))
        == is_warned
    )
