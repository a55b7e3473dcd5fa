"""A pod is told the host's names for its NICs only where it will find them."""

import pytest

from spanloom_edge.backends.kubernetes.discovery import Access, Claimable
from spanloom_edge.backends.kubernetes.pods import builder, identity
from spanloom_edge.backends.kubernetes.pods.devices import Node
from spanloom_edge.backends.kubernetes.pods.inputs import BuildContext
from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.edge import Advertise, EdgeConfig
from spanloom_schemas.spec.hardware import Nic, Profile, Wiring
from spanloom_schemas.wire.assignments import Program, Step
from tests.support.edge_parts import attempt, gang, part

PLUGIN = Access("nvidia.com/gpu", None, {"rdma/vf": 8})
DRA = Access(
    "nvidia.com/gpu",
    nic_claims=Claimable("dra.net", "nics", "dra.net", "rdmaDevice", ("mlx5_0",), (("p", "d"),)),
)
PRIVILEGED = {"containers": [{"securityContext": {"privileged": True}}]}
OWN = {"containers": [{"env": [{"name": "NCCL_IB_HCA", "value": "mine"}]}]}


@pytest.mark.parametrize(
    ("access", "spec", "env", "values"),
    [
        (DRA, {}, {}, ["=mlx5_0"]),
        (PLUGIN, PRIVILEGED | {"hostNetwork": True}, {}, ["=mlx5_0"]),
        (PLUGIN, {}, {}, []),
        (PLUGIN, {"hostNetwork": True}, {}, []),
        (DRA, OWN, {}, ["mine"]),
        (DRA, {}, {"NCCL_IB_HCA": "mine"}, ["mine"]),
    ],
)
def test_nics_are_named_where_the_names_hold_and_the_job_gives_none(access, spec, env, values):
    node = Node("n0", Profile(Wiring(2, nics=(Nic("mlx5_0", (0, 1)),)), "nvidia", "H100"), access, {}, {})
    program = Program("image", env=env, template={"spec": spec})
    held = part("j", Step.HOLD, gang(program=program, devices=[Devices((0, 1), ("mlx5_0",))]))
    pods = identity.PodSet("west", "a", attempt("j"), Position("log", 1, 5), "jobs", "train-1", "secret")
    shared = BuildContext(held, pods, "http://edge/secret", EdgeConfig("west", "a", Advertise("edge")))
    variables = builder.build_pod(shared, 0, node).pod["spec"]["containers"][0]["env"]
    assert [each["value"] for each in variables if each["name"] == "NCCL_IB_HCA"] == values
