"""What the edge makes of a part before it asks Kubernetes for anything."""

import msgspec
import pytest
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.client.api import Status
from spanloom_edge.backends.kubernetes.client.objects import Metadata
from spanloom_edge.backends.kubernetes.discovery import Access
from spanloom_edge.backends.kubernetes.pods import admission, builder, identity
from spanloom_edge.backends.kubernetes.pods.devices import Node, claimed_nics
from spanloom_edge.backends.kubernetes.pods.policy import violations
from spanloom_edge.backends.kubernetes.pods.template import read_template
from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.edge import Advertise, EdgeConfig, TemplatePolicy
from spanloom_schemas.spec.hardware import Nic, Profile, Wiring
from spanloom_schemas.spec.job import PerWorker
from spanloom_schemas.wire.assignments import Program, Step
from tests.support.edge_parts import attempt, gang, part

CONFIG = EdgeConfig("west", "a", Advertise("edge"), "active", namespaces={"*": "jobs"})
HOLD = identity.PodSet("west", "a", attempt("j"), Position("log", 1, 5), "jobs", "train-1", "secret")
PROFILE = Profile(
    Wiring(8, nics=(Nic("mlx5_0", (0, 1, 2, 3)), Nic("mlx5_1", (4, 5, 6, 7)))), "nvidia", "H100"
)
NODES = {
    f"n{i}": Node(f"n{i}", PROFILE, Access("nvidia.com/gpu", None, {"rdma/ib": 2}), {"shelf": str(i)}, {})
    for i in range(4)
}


def built(template=None, **fields):
    whole = part("j", Step.HOLD, gang(program=Program("image", template=template), **fields))
    blueprint = builder.BuildContext(whole, HOLD, "http://edge/secret", CONFIG)
    return builder.build_pod(blueprint, 0, NODES["n0"]).pod


def in_container(**fields):
    return {"containers": [{"name": "c"} | fields]}


def admitted(spec, config=CONFIG):
    return admission.admit(gang(program=Program("image", template={"spec": spec})), config, NODES)


def test_a_pod_has_no_credentials_and_never_restarts_alone():
    spec = built({"spec": {"restartPolicy": "Always"}})["spec"]
    assert (spec["automountServiceAccountToken"], spec["restartPolicy"]) == (False, "Never")


def test_the_placement_overrides_a_templates_gpus_and_keeps_its_other_resources():
    resources = {"limits": {"nvidia.com/gpu": 1, "hugepages-2Mi": "1Gi"}, "requests": {"cpu": 1}}
    pod = built(
        {"spec": in_container(resources=resources)}, gpus=range(4), workers=2, per_worker=PerWorker(1.5, 2)
    )
    assert pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "1500m", "memory": str(2 * 2**30)},
        "limits": {"hugepages-2Mi": "1Gi", "nvidia.com/gpu": "4", "rdma/ib": "1"},
    }


@pytest.mark.parametrize(("gpus", "pinned"), [(8, {"SPANLOOM_CPUS"}), (2, set())])
def test_a_worker_is_told_only_the_pins_that_hold_in_its_container(gpus, pinned):
    pod = built(devices=[Devices(tuple(range(gpus)), ("mlx5_0",))])
    names = {variable["name"] for variable in pod["spec"]["containers"][0]["env"]}
    assert names & {"SPANLOOM_CPUS", "CUDA_VISIBLE_DEVICES"} == pinned


def test_no_container_can_name_gpus_for_itself():
    greedy = {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}
    spec = built({"spec": {"containers": [greedy, greedy], "initContainers": [{}]}})["spec"]
    assert [
        [variable["value"] for variable in container["env"] if variable["name"] == "NVIDIA_VISIBLE_DEVICES"]
        for container in (*spec["containers"], *spec["initContainers"])
    ] == [[], ["void"], ["void"]]


def test_every_term_of_a_templates_affinity_is_narrowed_to_the_node():
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in ("x", "y")]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    pod = built({"spec": {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}})
    narrowed = pod["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
    assert [(t["matchExpressions"][0]["key"], t["matchFields"][0]["values"]) for t in narrowed] == [
        ("x", ["n0"]),
        ("y", ["n0"]),
    ]


def test_two_workers_never_claim_the_nic_that_they_share():
    claims = [claimed_nics(NODES["n0"], Devices(gpus, ("mlx5_0",))) for gpus in ((0, 1), (2, 3))]
    assert claims == [[0], []]


def test_a_pod_is_recognised_and_a_copy_of_it_is_not():
    metadata = msgspec.convert(built()["metadata"] | {"namespace": "jobs"}, Metadata)
    assert identity.identify(metadata, CONFIG) == identity.Identity(HOLD, 0, "worker", (0, 1))
    assert identity.identify(replace(metadata, name="debug"), CONFIG) is None
    assert identity.identify(metadata, replace(CONFIG, cluster="b")) is None


def test_a_tenant_takes_its_nearest_ancestors_namespace():
    namespaces = {"lab": "lab", "lab/llm": "llm"}
    tenants = ("lab/llm/small", "lab/vision", "labs")
    assert [identity.namespace_of(tenant, namespaces) for tenant in tenants] == ["llm", "lab", None]
    assert identity.namespace_of("labs", namespaces | {"*": "rest"}) == "rest"


@pytest.mark.parametrize(
    ("spec", "place", "allowing"),
    [
        ({"hostIPC": True}, "spec.hostIPC", {"privileged": True}),
        ({"hostNetwork": True}, "spec.hostNetwork", {"host_network": True}),
        ({"serviceAccount": "s3"}, "spec.serviceAccount", {"service_accounts": ("s3",)}),
        (
            {"volumes": [{"hostPath": {"path": "/data/"}}]},
            "spec.volumes[0].hostPath",
            {"host_paths": ("/data",)},
        ),
        (
            in_container(lifecycle={"preStop": {"httpGet": {"host": "elsewhere", "port": 80}}}),
            "spec.containers[0].probes or lifecycle, for a host",
            {"host_network": True},
        ),
        ({"volumes": [{"nfs": {}}]}, "spec.volumes[0].nfs", {"privileged": True}),
        (
            {"initContainers": [{"securityContext": {"privileged": True}}]},
            "spec.initContainers[0].securityContext.privileged",
            {"privileged": True},
        ),
        (
            in_container(securityContext={"capabilities": {"add": ["IPC_LOCK"]}}),
            "spec.containers[0].securityContext.capabilities",
            {"capabilities": ("IPC_LOCK",)},
        ),
    ],
)
def test_a_template_needs_the_operators_leave(spec, place, allowing):
    template = read_template({"spec": spec})
    assert list(violations(template, TemplatePolicy())) == [place]
    assert list(violations(template, TemplatePolicy(**allowing))) == []


@pytest.mark.parametrize(
    "spec",
    [
        {"nodeName": "n1"},
        {"volumes": [{"hostPath": {"path": "/data/../etc"}}]},
        {"volumes": [{"hostPath": {"path": "/database"}}]},
        {"volumes": [{"hostPath": {"path": "/data/perhaps-a-symlink"}}]},
        in_container(restartPolicy="Always"),
        {"containers": [{}, {"resources": {"limits": {"nvidia.com/gpu": 1}}}]},
    ],
)
def test_some_things_stay_forbidden_under_a_generous_policy(spec):
    config = replace(CONFIG, templates=TemplatePolicy(privileged=True, host_paths=("/data",)))
    refusal = admitted(spec, config)
    assert (refusal.reason.code, refusal.lasting) == ("template_forbidden", True)


@pytest.mark.parametrize(
    "spec",
    [[], {"containers": {}}, {"containers": [None]}, in_container(env="A=1"), {"volumes": [{"hostPath": 1}]}],
)
def test_a_misshapen_template_is_refused_for_good(spec):
    refusal = admitted(spec)
    assert (refusal.reason.code, refusal.lasting) == ("invalid_pod", True)


@pytest.mark.parametrize(
    ("rule", "ruled_out"),
    [
        ({"operator": "In", "values": ["1", "2"]}, ("n0", "n3")),
        ({"operator": "NotIn", "values": ["0"]}, ("n0",)),
        ({"operator": "Gt", "values": ["1"]}, ("n0", "n1")),
        ({"operator": "DoesNotExist"}, ("n0", "n1", "n2", "n3")),
    ],
)
def test_a_refusal_names_every_node_that_the_affinity_rules_out(rule, ruled_out):
    terms = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "shelf"} | rule]}]}
    refusal = admitted(
        {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}
    )
    assert (refusal.nodes, refusal.lasting) == (ruled_out, False)


@pytest.mark.parametrize(
    ("status", "code", "lasting"),
    [
        (Status(403, 'pods "p" is forbidden: exceeded quota: q'), "quota_exceeded", False),
        (Status(400, 'admission webhook "w" denied the request: no'), "admission_denied", True),
        (
            Status(403, 'pods "quota-1" is forbidden: namespace is being terminated'),
            "kubernetes_error",
            False,
        ),
        (Status(0, "no answer"), "kubernetes_error", False),
    ],
)
def test_only_a_refusal_that_waiting_cannot_mend_is_lasting(status, code, lasting):
    refusal = admission.of_status(status)
    assert (refusal.reason.code, refusal.lasting) == (code, lasting)
