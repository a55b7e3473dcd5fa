"""Both charts on a real API server, and the commands that the edge's chart runs, under its own RBAC."""

import json
import ssl
import subprocess

import msgspec
import pytest
import yaml

from spanloom_edge.backends.kubernetes.pods.identity import GATE, IDENTITY, Identity, PodSet
from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.spec.edge import PROBE_ANNOTATION, EdgeConfig, Link
from tests.support.charts import DEPLOY, HelmError, arguments_of, helm_command, install, render, secret_text
from tests.support.documents import parse_document
from tests.support.fake_machine import FakeMachine
from tests.support.kube import Api, ApiError, control_planes
from tests.support.nats import free_port
from tests.support.node_objects import H100, node
from tests.support.up import PATIENCE_S, TWO_HALLS, eventually

CHART = "spanloom-edge"
HOME, APPS, JOBS = (
    "/api/v1/namespaces/spanloom",
    "/apis/apps/v1/namespaces/spanloom",
    "/api/v1/namespaces/jobs",
)
VALUES = {
    **{"region": "small", "cluster": "a", "mode": "active", "namespaces": {"*": "jobs"}},
    **{"discovery": {"node_selector": {"pool": "ours"}}, "probe": {"enabled": True}},
}
CONTAINERS = [{"name": "main", "image": "example"}]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_planes(tmp_path_factory.mktemp("kube"), ["a"], schedulers=False) as planes:
        plane = planes["a"]
        plane.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": "jobs"}})
        for name, pool in (("ours", "ours"), ("theirs", "kueue")):
            plane.api.call("POST", "/api/v1/nodes", node(name, H100 | {"pool": pool}, {"nvidia.com/gpu": 4}))
        yield plane


def install_edge(plane, user, **values):
    install(plane, CHART, VALUES | values)
    (user.home / "edge.yaml").write_text(
        plane.api.call("GET", f"{HOME}/configmaps/{CHART}")["data"]["edge.yaml"]
    )


def account(plane, user, name, **spec):
    """A client and a kubeconfig with the token that a pod of this service account would have."""
    token = plane.api.call("POST", f"{HOME}/serviceaccounts/{name}/token", {"spec": spec})["status"]["token"]
    client = Api(plane.url, ssl.create_default_context(cafile=plane.certificate), token)
    return client, plane.write_kubeconfig(user.home / f"{name}.kubeconfig", token)


def refusal(client, *call):
    try:
        client.call(*call)
    except ApiError as error:
        return str(error)
    return ""


def doctor(user, kubeconfig, *options, status):
    done = user.run("doctor", "edge.yaml", "--kubeconfig", kubeconfig, "--json", *options, status=status)
    return [(each["check"], each["verdict"], each["message"]) for each in json.loads(done.stdout)["findings"]]


def test_the_gateways_chart_installs_and_an_upgrade_keeps_its_credentials(plane):
    def credentials(region):
        install(plane, "spanloom-gateway", {"region": region})
        return plane.api.call("GET", f"{HOME}/secrets/spanloom-gateway-credentials")

    first = credentials(TWO_HALLS)
    second = credentials(TWO_HALLS | {"clusters": [*TWO_HALLS["clusters"], {"name": "New_One"}]})
    for key in ("token", "gateway", "routes", "edge-a"):
        assert secret_text(first, key) == secret_text(second, key)
    url = secret_text(plane.api.call("GET", f"{HOME}/secrets/spanloom-gateway-edge-new-one-nats"), "url")
    password = secret_text(second, "edge-New_One")
    assert url == f"nats://edge-New_One:{password}@spanloom-gateway-nats.spanloom.svc:4222"


def test_the_edge_can_write_only_where_its_tenants_run(plane, user):
    install_edge(plane, user)
    edge, _ = account(plane, user, CHART)
    pod = {"metadata": {"name": "p"}, "spec": {"containers": CONTAINERS}}
    eventually(lambda: not refusal(edge, "POST", f"{JOBS}/pods?dryRun=All", pod))
    for call in (
        ("POST", f"{HOME}/pods", pod),
        ("GET", f"{JOBS}/secrets"),
        ("PATCH", "/api/v1/nodes/ours", {}),
        ("PATCH", f"{APPS}/deployments/{CHART}/scale", {}),
    ):
        assert refusal(edge, *call).startswith("403")
    install_edge(plane, user, mode="observe")
    eventually(lambda: refusal(edge, "POST", f"{JOBS}/pods?dryRun=All", pod).startswith("403"))


def test_doctor_passes_under_the_charts_rbac_and_names_a_missing_permission(plane, user):
    install_edge(plane, user)
    _, kubeconfig = account(plane, user, CHART)
    findings = doctor(user, kubeconfig, status=0)
    assert ("nodes", "ok", "Nodes: 1. GPUs: 4. Levels: none.") in findings
    assert {finding[:2] for finding in findings} == {
        *(("permissions", "ok"), ("nodes", "ok"), ("nodes", "warning")),
        *(("kubelets", "unchecked"), ("isolation", "unchecked"), ("nats", "unchecked")),
    }

    path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/jobs/roles/spanloom.{CHART}"
    rules = plane.api.call("GET", path)["rules"]
    plane.api.call("PATCH", path, {"rules": [rule for rule in rules if rule["resources"] != ["pods/log"]]})
    missing = f"system:serviceaccount:spanloom:{CHART} may not get pods/log in namespace jobs."
    for caller in ((kubeconfig,), (plane.kubeconfig, "--service-account", CHART)):
        failed = [finding for finding in doctor(user, *caller, status=1) if finding[1] == "failed"]
        assert failed == [("permissions", "failed", missing)]
    plane.api.call("DELETE", path)


def test_doctor_says_what_to_mend_when_it_is_refused_or_not_answered(plane, user):
    install_edge(plane, user)
    kubeconfig = plane.write_kubeconfig(user.home / "expired", "no-longer-valid")
    nats_url = f"nats://edge:hidden@127.0.0.1:{free_port()}"
    said = user.run("doctor", "edge.yaml", "--kubeconfig", kubeconfig, "--nats-url", nats_url, status=1)
    assert "To mend it, renew the credential." in said.stdout
    assert "To mend it, check the address" in said.stdout
    assert "hidden" not in said.stdout
    assert said.stderr == "Error: 3 checks failed\n"


def test_the_probe_publishes_on_its_own_node_and_can_change_nothing_else(plane, user, tmp_path):
    install_edge(plane, user)
    name, machine = f"{CHART}-probe", FakeMachine(tmp_path)
    machine.add_nvidia_smi()
    spec = {"nodeName": "ours", "serviceAccountName": name, "containers": CONTAINERS}
    plane.api.call("POST", f"{HOME}/pods", {"metadata": {"name": "probe"}, "spec": spec})
    probe, kubeconfig = account(
        plane, user, name, boundObjectRef={"apiVersion": "v1", "kind": "Pod", "name": "probe"}
    )
    report = {"metadata": {"annotations": {PROBE_ANNOTATION: "{}"}}}
    eventually(
        lambda: "only to the node" in refusal(probe, "PATCH", "/api/v1/nodes/theirs?dryRun=All", report)
    )
    for change in (
        {"spec": {"unschedulable": True}},
        {"metadata": {"labels": {"pool": None}}},
        {"metadata": {"annotations": {"other": "x"}}},
    ):
        assert "only its own annotation" in refusal(probe, "PATCH", "/api/v1/nodes/ours", change)

    user.env["PATH"] = str(machine.tools)
    local = {"/host/sys": machine.sysfs, "$(NODE_NAME)": "ours"}
    arguments = arguments_of(plane.api.call("GET", f"{APPS}/daemonsets/{name}"), local)
    process = user.start(*arguments, "--kubeconfig", kubeconfig)
    assert json.loads(process.stderr.readline())["message"] == "node ours has 4 GPUs and 2 NICs"
    process.terminate()
    assert process.wait(PATIENCE_S) == 0
    found = user.json(
        "discover", user.write("nodes.json", plane.api.call("GET", "/api/v1/nodes")), "--edge", "edge.yaml"
    )
    (profile,) = found["inventory"]["profiles"].values()
    assert (profile["wiring"]["islands"], profile["nic_gbps"]) == ([[0, 1], [2, 3]], 400)


def test_uninstalling_leaves_running_pods_and_no_gated_ones(plane, user):
    install_edge(plane, user)
    for stem, cluster, gates in (("running", "a", []), ("held", "a", [GATE]), ("foreign", "b", [GATE])):
        hold = PodSet("small", cluster, AttemptId(stem, 0, 1), Position("log", 0, 1), "jobs", stem, "secret")
        annotations = {IDENTITY: msgspec.json.encode(Identity(hold, 0, "main", ())).decode()}
        spec = {"containers": CONTAINERS, "schedulingGates": [{"name": gate} for gate in gates]}
        metadata = {"name": hold.pod_name(0), "annotations": annotations}
        plane.api.call("POST", f"{JOBS}/pods", {"metadata": metadata, "spec": spec})

    jobs = "/apis/batch/v1/namespaces/spanloom/jobs"
    with subprocess.Popen(
        helm_command("uninstall", CHART, "--timeout=90s", kubeconfig=plane.kubeconfig)
    ) as helm:
        # There is no Job controller or kubelet, so the test runs the hook and reports that it is done.
        (hook,) = eventually(lambda: plane.api.items(jobs))
        _, kubeconfig = account(plane, user, hook["spec"]["template"]["spec"]["serviceAccountName"])
        done = user.run(*arguments_of(hook, {"/etc/spanloom/": ""}), "--kubeconfig", kubeconfig)
        assert done.stdout == "Removed 1 gated pod.\n"
        assert plane.api.call("GET", f"{APPS}/deployments/{CHART}")["spec"]["replicas"] == 0
        now = hook["metadata"]["creationTimestamp"]
        conditions = [{"type": kind, "status": "True"} for kind in ("SuccessCriteriaMet", "Complete")]
        status = {"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions}
        plane.api.call("PATCH", f"{jobs}/{hook['metadata']['name']}/status", {"status": status})
    assert helm.returncode == 0
    assert [pod["metadata"]["name"] for pod in plane.api.items(f"{JOBS}/pods")] == ["foreign-0", "running-0"]
    assert not plane.api.items("/apis/rbac.authorization.k8s.io/v1/namespaces/spanloom/roles")


def test_the_kind_values_give_files_that_load():
    values = yaml.safe_load((DEPLOY / "kind/edge.yaml").read_text())
    objects = render(CHART, values, "--set=cluster=hall-a,links[0].peer=hall-b,links[0].gbps=400")
    config = parse_document(objects["ConfigMap", CHART]["data"]["edge.yaml"], EdgeConfig)
    assert (config.links, config.advertise.address) == ((Link("hall-b", 400),), "spanloom-edge.spanloom.svc")
    values = yaml.safe_load((DEPLOY / "kind/gateway.yaml").read_text())
    objects = render("spanloom-gateway", values, f"--set-file=region={DEPLOY / 'kind/region.yaml'}")
    assert objects["Service", "spanloom-gateway-nats"]["spec"]["ports"][0]["nodePort"] == 30422


def test_the_region_files_profiles_that_match_reach_the_edge():
    written = {"big": {"matches": ["*H100*"], "gpus": 8}, "listed": {"gpus": 0}, "both": {"matches": ["a"]}}
    own = {"profiles": {"both": {"matches": ["b"]}}}
    objects = render(CHART, VALUES | {"regionFile": yaml.dump({"profiles": written}), "discovery": own})
    profiles = parse_document(objects["ConfigMap", CHART]["data"]["edge.yaml"], EdgeConfig).discovery.profiles
    assert {name: profile.matches for name, profile in profiles.items()} == {
        "big": ("*H100*",),
        "both": ("b",),
    }


@pytest.mark.parametrize("values", [{"cluster": ""}, {"mode": "on"}, {"discovery": {"nodeSelector": {}}}])
def test_mistaken_values_are_refused(values):
    with pytest.raises(HelmError, match=next(iter(values))):
        render(CHART, VALUES | values)
