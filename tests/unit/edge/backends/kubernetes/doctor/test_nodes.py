"""The doctor's advice on kubelets and device classes, from an API server's canned answers."""

import json

import pytest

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
