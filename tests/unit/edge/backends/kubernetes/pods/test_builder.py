"""What the edge makes of a part before it asks Kubernetes for anything."""

import msgspec
import pytest
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.client.api import Status
from spanloom_edge.backends.kubernetes.client.objects import Metadata, Namespace
from spanloom_edge.backends.kubernetes.discovery import Access, Claimable
from spanloom_edge.backends.kubernetes.pods import admission, builder, identity, nvlink
from spanloom_edge.backends.kubernetes.pods.devices import Node, claimed_nics
from spanloom_edge.backends.kubernetes.pods.inputs import BuildContext
from spanloom_edge.backends.kubernetes.pods.policy import violations
from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.edge import Advertise, EdgeConfig, TemplatePolicy
from spanloom_schemas.spec.hardware import Nic, Profile, Wiring
from spanloom_schemas.spec.job import PerWorker
from spanloom_schemas.spec.pod_template import read_template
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


def built(template=None, env=None, node=NODES["n0"], config=CONFIG, labels=None, **fields):
    whole = part("j", Step.HOLD, gang(program=Program("image", None, env or {}, template), **fields))
    blueprint = BuildContext(
        whole, HOLD, "http://edge/secret", config, Namespace(Metadata(labels=labels or {}))
    )
    return builder.build_pod(blueprint, 0, node).pod


def variables_of(pod):
    return {
        each["name"]: each.get("value", each.get("valueFrom")) for each in pod["spec"]["containers"][0]["env"]
    }


def in_container(**fields):
    return {"containers": [{"name": "c"} | fields]}


def admitted(spec, config=CONFIG, **fields):
    return admission.admit(gang(program=Program("image", template={"spec": spec}), **fields), config, NODES)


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


def test_a_worker_has_shared_memory_unless_its_template_sees_to_that():
    spec = built()["spec"]
    ((volume,), (mount,)) = spec["volumes"], spec["containers"][0]["volumeMounts"]
    assert (volume["emptyDir"], mount) == (
        {"medium": "Memory"},
        {"name": volume["name"], "mountPath": "/dev/shm"},
    )
    for own in ({"hostIPC": True}, in_container(volumeMounts=[{"name": "own", "mountPath": "/dev/shm/"}])):
        assert built({"spec": own})["spec"]["volumes"] == []


def test_a_workers_command_is_not_process_one():
    assert [built({"spec": spec})["spec"]["shareProcessNamespace"] for spec in ({}, {"hostPID": True})] == [
        True,
        False,
    ]


def test_a_pod_on_the_hosts_network_keeps_the_clusters_dns():
    assert built({"spec": {"hostNetwork": True}})["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert built({"spec": {"hostNetwork": True, "dnsPolicy": "Default"}})["spec"]["dnsPolicy"] == "Default"


def test_a_pod_tolerates_the_vendors_taints_and_is_left_alone_by_autoscalers():
    pod = built()
    assert {each["key"] for each in pod["spec"]["tolerations"]} == {"nvidia.com/gpu", "amd.com/gpu"}
    kept = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    assert pod["metadata"]["annotations"].items() >= kept.items()


def test_an_eviction_gives_no_more_grace_than_the_job_has_or_its_cut_off_leaves():
    template = {"spec": {"terminationGracePeriodSeconds": 9000}}
    graces_s = [
        built(template, grace_s=600, lost_after_s=s)["spec"]["terminationGracePeriodSeconds"]
        for s in (None, 100)
    ]
    assert graces_s == [600, 90]


def test_torchrun_announces_the_pods_address_and_waits_as_long_as_the_job_may_take_to_start():
    variables = variables_of(built(start_timeout_s=3600))
    assert variables["PET_LOCAL_ADDR"] == {"fieldRef": {"fieldPath": "status.podIP"}}
    assert variables["PET_RDZV_CONF"] == "timeout=3600,join_timeout=3600,read_timeout=3600"
    own = variables_of(built(env={"PET_RDZV_CONF": "timeout=9", "PET_LOCAL_ADDR": "fabric"}))
    settings = dict(pair.split("=") for pair in own["PET_RDZV_CONF"].split(","))
    assert (own["PET_LOCAL_ADDR"], settings["timeout"], settings["join_timeout"]) == ("fabric", "9", "1800")


@pytest.mark.parametrize(
    ("changes", "added"),
    [
        ({}, ["IPC_LOCK"]),
        ({"workers": 1}, None),
        ({"config": replace(CONFIG, templates=TemplatePolicy(capabilities=()))}, None),
        ({"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}, None),
    ],
)
def test_a_worker_with_rdma_may_lock_memory_where_that_is_allowed(changes, added):
    (worker,) = built(**{"gpus": range(8), "workers": 2} | changes)["spec"]["containers"]
    assert worker.get("securityContext", {}).get("capabilities", {}).get("add") == added


def test_nics_under_nvidias_domain_are_not_taken_for_gpus():
    limits = {"nvidia.com/hostdev": 2, "nvidia.com/site-nic": 1, "nvidia.com/mig-1g.10gb": 1}
    (worker,) = built({"spec": in_container(resources={"limits": limits})})["spec"]["containers"]
    assert worker["resources"]["limits"] == {
        "nvidia.com/hostdev": 2,
        "nvidia.com/site-nic": 1,
        "nvidia.com/gpu": "2",
    }


def test_the_worker_requests_what_its_sidecars_and_overhead_leave_of_the_booking():
    sidecar = {"resources": {"requests": {"cpu": 1}}}
    spec = {"containers": [{}, sidecar], "overhead": {"cpu": "250m"}}
    asked = [
        built({"spec": spec}, per_worker=PerWorker(cpus))["spec"]["containers"][0]["resources"]["requests"]
        for cpus in (9.25, 1.25)
    ]
    assert asked == [{"cpu": "8000m"}, {}]


def test_env_from_is_refused_only_where_it_could_name_another_workers_gpus():
    def spec(**source):
        return in_container(envFrom=[{"secretRef": {"name": "s"}} | source])

    for risky in (spec(), spec(prefix="NVIDIA_")):
        assert (admitted(risky).reason.code, admitted(risky).lasting) == ("template_forbidden", True)
    trusting = replace(CONFIG, templates=TemplatePolicy(env_from=True))
    assert (
        admitted(spec(prefix="MY_"))
        == admitted(spec(), gpus=range(8))
        == admitted(spec(), trusting)
        == "jobs"
    )


def test_under_dra_nothing_can_name_other_gpus_and_a_templates_claims_are_kept():
    claimable = Claimable("gpu.nvidia.com", "gpus", "gpu.nvidia.com", "uuid", tuple("abcdefgh"), ())
    spec = in_container(resources={"claims": [{"name": "imex"}]})
    spec["resourceClaims"] = [{"name": "imex", "resourceClaimTemplateName": "channel"}]
    pod = built({"spec": spec}, node=replace(NODES["n0"], access=Access(gpu_claims=claimable)))
    assert variables_of(pod)["NVIDIA_VISIBLE_DEVICES"] == "void"
    for claims in (pod["spec"]["resourceClaims"], pod["spec"]["containers"][0]["resources"]["claims"]):
        assert [claim["name"] for claim in claims] == ["imex", "spanloom-devices"]


def test_only_whole_nodes_that_share_a_clique_get_a_channel_and_others_do_without_nvlink():
    cliques = {"n0": "x", "n1": "x", "n2": "y", "n3": None}
    nodes = {
        name: replace(NODES[name], access=Access(nvlink_clique=clique)) for name, clique in cliques.items()
    }
    joined = [
        nvlink.joined_nodes(gang(tuple(nodes), range(gpus), program=Program("i")), nodes) for gpus in (8, 4)
    ]
    assert joined == [{"n0", "n1"}, set()]
    assert [variables_of(built(node=nodes[name])).get("NCCL_MNNVL_ENABLE") for name in ("n2", "n3")] == [
        "0",
        None,
    ]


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
            in_container(securityContext={"capabilities": {"add": ["SYS_PTRACE"]}}),
            "spec.containers[0].securityContext.capabilities",
            {"capabilities": ("SYS_PTRACE",)},
        ),
        (
            {"resourceClaims": [{"name": "imex", "resourceClaimTemplateName": "channel"}]},
            "spec.resourceClaims[0]",
            {"claim_templates": ("channel",)},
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
        {"resourceClaims": [{"name": "gpus", "resourceClaimName": "another-workers"}]},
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


def test_python_prints_at_once_unless_the_job_says_otherwise():
    assert variables_of(built())["PYTHONUNBUFFERED"] == "1"
    assert variables_of(built(env={"PYTHONUNBUFFERED": "0"}))["PYTHONUNBUFFERED"] == "0"
