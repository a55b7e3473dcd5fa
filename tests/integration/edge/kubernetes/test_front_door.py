"""Workloads applied with kubectl, under the real Job and Deployment controllers and the chart's policies.

For JobSet and MPIJob the tests create the pods, as those operators would.
"""

import contextlib
import json
import urllib.request

import pytest

from tests.support import charts
from tests.support.kube import ApiError, ControlPlane
from tests.support.kube_jobs import sleeper
from tests.support.kube_operators import GATE, indexed_job, pod_of, template
from tests.support.kube_region import ENDED, OTHERS, TEAM, eventually

PODS, EVENTS = f"/api/v1/namespaces/{TEAM}/pods", f"/api/v1/namespaces/{TEAM}/events"
BATCH = f"/apis/batch/v1/namespaces/{TEAM}/jobs"
DEPLOYMENTS = f"/apis/apps/v1/namespaces/{TEAM}/deployments"
JOBSETS = f"/apis/jobset.x-k8s.io/v1alpha2/namespaces/{TEAM}/jobsets"
MPIJOBS = f"/apis/kubeflow.org/v2beta1/namespaces/{TEAM}/mpijobs"
SPANLOOM_JOBS = f"/apis/spanloom.io/v1alpha1/namespaces/{TEAM}/spanloomjobs"
INDEX = "batch.kubernetes.io/job-completion-index"

# Saves when asked and exits with 0 at once, which its Job must not take for success. Resumed, it finishes.
TRAINER = """
import json, os, pathlib, signal, sys, time, urllib.request
signal.signal(signal.SIGTERM, signal.SIG_IGN)
folder, rank = pathlib.Path(os.environ["FOLDER"]), os.environ["JOB_COMPLETION_INDEX"]
def ask(query="", body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        try:
            return json.load(opener.open(os.environ["URL"] + query, body and json.dumps(body).encode()))
        except OSError:
            time.sleep(0.1)
if resumed := os.environ["RESUME_FROM"]:
    (folder / f"resumed{rank}").write_text(resumed)
    sys.exit()
ask()
(folder / f"polling{rank}").touch()
while not ask("?wait_s=30")["requested"]:
    pass
(folder / f"told{rank}").touch()
if rank == "0":
    while not (folder / "told1").exists():
        time.sleep(0.05)
    ask(body={"path": "/ckpt/7", "final": True})
    (folder / "answered").touch()
while not (folder / "answered").exists():
    time.sleep(0.05)
"""


class Team:
    """The namespace that has opted in."""

    def __init__(self, region):
        self.region, self.site, self.api = region, region.a, region.a.api

    def create(self, path, body):
        return self.api.call("POST", path, body)

    def delete(self, path):
        self.api.call("DELETE", path, {"propagationPolicy": "Background"})

    def get(self, path, name):
        return self.api.call("GET", f"{path}/{name}")

    def pods(self):
        return [pod for pod in self.api.items(PODS) if pod["status"]["phase"] in ("Pending", "Running")]

    def running(self):
        pods = (pod for pod in self.pods() if "deletionTimestamp" not in pod["metadata"])
        return {pod["metadata"]["name"]: pod for pod in pods if pod["status"]["phase"] == "Running"}

    def is_gated(self, name):
        return {"name": GATE} in self.get(PODS, name)["spec"].get("schedulingGates", ())

    def said(self, name, reason):
        def messages():
            events = (each for each in self.api.items(EVENTS) if each["involvedObject"]["name"] == name)
            return " ".join(each["message"] for each in events if each["reason"] == reason)

        return eventually(messages)

    def jobs(self, name):
        return self.region.api.call("GET", f"/v1/jobs?name={name}")["jobs"]

    def job(self, name):
        return eventually(lambda: self.jobs(name))[-1]["id"]

    def fill(self, gpus=16, **keys):
        job = self.region.submit("filler", **sleeper(gpus=gpus, clusters=["a"], **keys))
        self.region.wait_for(job, "running")
        return job


@pytest.fixture
def team(region):
    team = Team(region)
    yield team
    for path in (BATCH, DEPLOYMENTS, JOBSETS, MPIJOBS, SPANLOOM_JOBS, PODS):
        for each in team.api.items(path):
            with contextlib.suppress(ApiError):
                team.delete(f"{path}/{each['metadata']['name']}")
    region.a.kubelet.dead_nodes.clear()
    eventually(lambda: not team.pods())


def test_a_workloads_output_outlives_its_pods(team, region):
    if not isinstance(team.site.cluster, ControlPlane):
        pytest.skip("an API server in a container cannot reach the stand-in kubelet on loopback")
    team.create(BATCH, indexed_job("talks", pod=template(8, "import time; print('hello'); time.sleep(300)")))
    job = team.job("talks")
    region.wait_for(job, "running")

    def lines():
        with region.command("logs", job, "--all") as reader:
            return sorted(reader.stdout)

    eventually(lambda: len(lines()) == 2)
    team.delete(f"{BATCH}/talks")
    eventually(lambda: not team.api.items(PODS))
    assert lines() == ["[0] hello\n", "[1] hello\n"]


def from_annotation(variable, key):
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}}


@pytest.mark.parametrize("restarts", [False, True])
def test_an_indexed_job_waits_runs_as_a_gang_is_preempted_resumes_and_completes(
    team, region, tmp_path, restarts
):
    def restart_edge():
        if restarts:
            team.site.edge.stop()
            team.site.start_edge()

    name, filler = f"train-{restarts}".lower(), team.fill(8)
    env = [
        {"name": "FOLDER", "value": str(tmp_path)},
        from_annotation("JOB_COMPLETION_INDEX", INDEX),
        from_annotation("URL", "spanloom.io/checkpoint-url"),
        from_annotation("RESUME_FROM", "spanloom.io/resume-from"),
    ]
    assert "created" in team.site.kubectl(
        "apply", "-f-", given=indexed_job(name, pod=template(8, TRAINER, env))
    )
    job = team.job(name)
    # While it waits it has no pods, which would count against a quota, and its deadline does not run.
    eventually(lambda: team.get(BATCH, name)["spec"]["suspend"] and not team.pods())
    assert f"job {job} waits: " in team.site.kubectl("describe", "job", name)
    restart_edge()

    region.cancel(filler)
    record = region.wait_for(job, "running")
    assert (record["submitted_by"], record["tenant"], record["gpus"]) == ("edge:a", "default", 16)
    nodes = {int(pod["metadata"]["labels"][INDEX]): pod["spec"]["nodeName"] for pod in team.pods()}
    assert nodes == dict(enumerate(worker["node"] for worker in record["runs"][0]["workers"]))
    assert "a/a0" in team.said(name, "Running")
    eventually(lambda: len(list(tmp_path.glob("polling*"))) == 2)
    first_pods = team.running().keys()
    restart_edge()
    assert team.running().keys() == first_pods

    urgent = team.fill(16, priority=1)
    assert (tmp_path / "answered").exists()
    assert "filler" in team.said(name, "Stopped")
    region.cancel(urgent)
    runs = region.wait_for(job, "succeeded")["runs"]
    assert [(run["ended_by"], run["preempted_by"]) for run in runs] == [
        ("preempted", urgent),
        ("finished", None),
    ]
    assert [path.read_text() for path in tmp_path.glob("resumed*")] == ["/ckpt/7"] * 2
    status = team.get(BATCH, name)["status"]
    assert (status["succeeded"], status.get("failed", 0)) == (2, 0)
    assert len(team.jobs(name)) == 1


def test_a_replaced_pod_gets_its_ranks_place_and_deleting_the_job_cancels_it(team, region):
    team.create(BATCH, indexed_job("replaced", backoffLimit=3, pod=template(4)))
    job = team.job("replaced")
    region.wait_for(job, "running")
    assert eventually(lambda: region.fits(gpus=24)), "its pods are booked, and not also counted as foreign"
    old = next(pod for pod in team.pods() if pod["metadata"]["labels"][INDEX] == "1")
    team.delete(f"{PODS}/{old['metadata']['name']}")

    def replacement():
        pods = (pod for name, pod in team.running().items() if name != old["metadata"]["name"])
        return next((pod for pod in pods if pod["metadata"]["labels"][INDEX] == "1"), None)

    assert eventually(replacement)["spec"]["nodeName"] == old["spec"]["nodeName"]
    assert [len(each["runs"]) for each in team.jobs("replaced")] == [1]
    assert "deleted" in team.site.kubectl("delete", "job", "replaced")
    region.wait_for(job, "cancelled")


def test_while_the_edge_is_down_pods_stay_gated_and_a_deletion_is_not_missed(team, region):
    team.create(BATCH, indexed_job("doomed"))
    doomed = team.job("doomed")
    region.wait_for(doomed, "running")
    team.site.edge.kill()
    team.delete(f"{BATCH}/doomed")
    team.create(PODS, template() | {"metadata": {"name": "patient"}})
    eventually(lambda: len(team.pods()) == 1)
    assert team.is_gated("patient")
    team.site.start_edge()
    region.wait_for(doomed, "cancelled")
    region.wait_for(team.job("patient"), "running")


def test_a_deployments_pods_are_gangs_of_one_that_a_preemption_deletes(team, region):
    labels = {"app": "serve"}
    pod = template(8, restartPolicy="Always") | {"metadata": {"labels": labels}}
    spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": pod}
    team.create(DEPLOYMENTS, {"metadata": {"name": "serve"}, "spec": spec})
    first = eventually(lambda: len(running := team.running()) == 2 and set(running))
    for name in first:
        region.wait_for(team.job(name), "running")
    urgent = team.fill(8, priority=1)
    (waiting,) = eventually(lambda: {pod["metadata"]["name"] for pod in team.pods()} - first)
    assert "waits" in team.said(waiting, "Queued")
    assert len(first & team.running().keys()) == 1
    region.cancel(urgent)
    eventually(lambda: waiting in team.running())


def test_only_the_edges_own_suspension_is_undone_and_a_users_keeps_the_checkpoint(team, region):
    team.create(BATCH, indexed_job("paused"))
    first = team.job("paused")
    region.wait_for(first, "running")
    url = team.pods()[0]["metadata"]["annotations"]["spanloom.io/checkpoint-url"]
    assert "/checkpoint/operator." in url
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b'{"path": "/ckpt/3"}').close()
    team.api.call("PATCH", f"{BATCH}/paused", {"spec": {"suspend": True}})
    region.wait_for(first, "cancelled")
    eventually(lambda: "spanloom.io/key" not in team.get(BATCH, "paused")["metadata"].get("annotations", {}))
    assert team.get(BATCH, "paused")["spec"]["suspend"]

    team.api.call("PATCH", f"{BATCH}/paused", {"spec": {"suspend": False}})
    second = eventually(lambda: team.jobs("paused")[1:])[0]["id"]
    region.wait_for(second, "running")
    resumed = [pod["metadata"]["annotations"]["spanloom.io/resume-from"] for pod in team.running().values()]
    assert resumed == ["/ckpt/3"] * 2
    region.cancel(second)
    assert "resume it" in team.said("paused", "Cancelled")
    assert team.get(BATCH, "paused")["spec"]["suspend"]
    assert not team.get(BATCH, "paused")["status"].get("failed")


def test_a_gang_that_loses_a_node_is_suspended_and_spends_no_retry(team, region):
    team.create(BATCH, indexed_job("unlucky"))
    job = team.job("unlucky")
    region.wait_for(job, "running")
    team.site.kubelet.dead_nodes.add("a1")
    team.site.set_ready("a1", "Unknown")
    team.site.change_node("a1", taints=[{"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}])
    lost = next(name for name, pod in team.running().items() if pod["spec"]["nodeName"] == "a1")
    disruption = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}
    team.api.call("PATCH", f"{PODS}/{lost}/status", {"status": {"conditions": [disruption]}})
    eventually(lambda: region.job(job)["runs"][0]["ended_by"] == "fault")
    owner = team.get(BATCH, "unlucky")
    assert owner["spec"]["suspend"]
    assert not owner["status"].get("failed")
    assert region.job(job)["state"] not in ENDED


def test_a_workload_that_cannot_be_honoured_stays_gated_and_says_why(team, region):
    options = "spanloom.io/options"
    team.create(BATCH, indexed_job("typo", annotations={options: "priorty: 1"}))
    team.create(BATCH, indexed_job("huge", pods=3))
    team.create(BATCH, indexed_job("forged", annotations={options: "tenant: other"}))
    team.create(BATCH, indexed_job("classy", annotations={options: "class: critical"}))
    assert "priority" in team.said("typo", "Refused")
    assert "3 workers of 8" in team.said("huge", "Refused")
    assert "tenant" in team.said("forged", "Refused")
    assert "critical" in team.said("classy", "Refused")
    eventually(lambda: len(team.pods()) == 9)
    assert all(team.is_gated(pod["metadata"]["name"]) for pod in team.pods())

    team.api.call("PATCH", f"{BATCH}/typo", {"metadata": {"annotations": {options: "priority: 1"}}})
    assert region.wait_for(team.job("typo"), "running")["priority"] == 1


def test_no_pod_is_released_until_all_exist_with_no_other_gate(team, region):
    kueue = "kueue.x-k8s.io/pod-group"
    group = {"labels": {f"{kueue}-name": "pair"}, "annotations": {f"{kueue}-total-count": "2"}}
    team.create(PODS, template() | {"metadata": {"name": "pair-0"} | group})
    team.create(PODS, template(gates=(GATE, "example.org/data")) | {"metadata": {"name": "pair-1"} | group})
    assert "1 of its 2 pods" in team.said("pair-0", "Incomplete")
    assert team.is_gated("pair-0")
    team.api.call("PATCH", f"{PODS}/pair-1", {"spec": {"schedulingGates": [{"name": GATE}]}})
    assert region.wait_for(team.job("pair-0"), "running")["gpus"] == 16


def test_pods_that_come_in_stages_are_each_released_into_their_booked_place(team, region):
    gpus = {"first": 2, "second": 8}

    def stage(name, **keys):
        return {"name": name, "replicas": 1, "template": {"spec": {"template": template(gpus[name])}}} | keys

    stages = [stage("first"), stage("second", dependsOn=[{"name": "first", "status": "Ready"}])]
    head = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": "staged"}}
    owner = team.create(JOBSETS, head | {"spec": {"replicatedJobs": stages}})

    def start(name):
        labels = {"jobset.sigs.k8s.io/replicatedjob-name": name}
        child = indexed_job(name, pods=1, pod=template(gpus[name]) | {"metadata": {"labels": labels}})
        team.create(BATCH, pod_of(owner, name, labels, child))

    start("first")
    record = region.wait_for(team.job("staged"), "running")
    assert record["gpus"] == 10
    start("second")
    eventually(lambda: len(team.running()) == 2)
    nodes = [pod["spec"]["nodeName"] for _, pod in sorted(team.running().items())]
    assert nodes == [worker["node"] for worker in record["runs"][0]["workers"]]
    assert not team.jobs("first") + team.jobs("second")


def test_a_launcher_with_no_gpus_is_booked_with_its_workers_and_the_operator_says_when_it_ends(team, region):
    launcher, kubeflow = template(0, tolerations=[{"operator": "Exists"}]), "training.kubeflow.org/"
    specs = {
        "Launcher": {"replicas": 1, "template": launcher},
        "Worker": {"replicas": 2, "template": template()},
    }
    head = {"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "metadata": {"name": "mpi"}}
    owner = team.create(
        MPIJOBS, head | {"spec": {"mpiReplicaSpecs": specs, "runPolicy": {"backoffLimit": 1}}}
    )
    team.create(PODS, pod_of(owner, "mpi-launcher", {f"{kubeflow}job-role": "launcher"}, launcher))
    for index in (1, 0):
        labels = {f"{kubeflow}job-role": "worker", f"{kubeflow}replica-index": str(index)}
        team.create(PODS, pod_of(owner, f"mpi-worker-{index}", labels, template()))
    job = team.job("mpi")
    record = region.wait_for(job, "running")
    pods = eventually(lambda: len(running := team.running()) == 3 and running)
    assert [(worker["node"], len(worker["gpus"])) for worker in record["runs"][0]["workers"]] == [
        (pods[f"mpi-{name}"]["spec"]["nodeName"], gpus)
        for name, gpus in (("launcher", 0), ("worker-0", 8), ("worker-1", 8))
    ]

    as_edge = team.site.as_edge()
    as_edge.call("PATCH", f"{MPIJOBS}/mpi?dryRun=All", {"spec": {"runPolicy": {"suspend": True}}})
    for change in ({"runPolicy": {"backoffLimit": None}}, {"slotsPerWorker": 2}):
        with pytest.raises(ApiError, match="the edge may change nothing in the spec but"):
            as_edge.call("PATCH", f"{MPIJOBS}/mpi", {"spec": change})
    team.api.call(
        "PATCH", f"{MPIJOBS}/mpi", {"status": {"conditions": [{"type": "Succeeded", "status": "True"}]}}
    )
    region.wait_for(job, "succeeded")
    assert not team.running()


def test_the_policies_keep_gpus_behind_the_gate_and_other_namespaces_are_left_alone(team, region):
    elsewhere = f"/api/v1/namespaces/{OTHERS}/pods"
    before = team.create(elsewhere, template() | {"metadata": {"name": "elsewhere"}})
    team.create(f"{elsewhere}?dryRun=All", template(gates=()) | {"metadata": {"name": "free"}})
    team.create(f"{PODS}?dryRun=All", template(0, gates=()) | {"metadata": {"name": "no-gpus"}})
    with pytest.raises(ApiError, match="give the pod `schedulingGates"):
        team.create(PODS, template(gates=()) | {"metadata": {"name": "ungated"}})
    team.create(PODS, template(9) | {"metadata": {"name": "large"}})
    team.said("large", "Refused")
    with pytest.raises(ApiError, match="only Spanloom lifts"):
        team.api.call("PATCH", f"{PODS}/large", {"spec": {"schedulingGates": None}})
    with pytest.raises(ApiError, match="only Spanloom changes"):
        team.api.call("PATCH", f"{PODS}/large", {"metadata": {"annotations": {"spanloom.io/seat": "{}"}}})
    assert team.get(elsewhere, "elsewhere")["spec"] == before["spec"]
    assert not team.jobs("elsewhere")
    team.delete(f"{elsewhere}/elsewhere")


def test_the_mutating_policy_adds_the_gate_to_pods_with_gpus(region):
    values = {"region": "west", "cluster": "b", "mode": "active"}
    door = {"frontDoor": {"namespaces": {TEAM: "default"}, "addGate": True}}
    api, paths = region.b.api, []
    for (kind, name), each in charts.render("spanloom-edge", values | door).items():
        if kind.startswith("Mutating"):
            plural = "mutatingadmissionpolicies" if kind.endswith("Policy") else f"{kind.lower()}s"
            api.call("POST", f"/apis/{each['apiVersion']}/{plural}", each)
            paths.append(f"/apis/{each['apiVersion']}/{plural}/{name}")

    def gates(gpus, *written):
        pod = api.call(
            "POST", f"{PODS}?dryRun=All", template(gpus, gates=written) | {"metadata": {"name": "x"}}
        )
        return [gate["name"] for gate in pod["spec"].get("schedulingGates", ())]

    try:
        assert eventually(lambda: gates(1)) == [GATE]
        assert (gates(0), gates(1, GATE), gates(1, "a.org/b")) == ([], [GATE], ["a.org/b", GATE])
    finally:
        for path in paths:
            region.b.remove(path)


def test_a_spanloom_job_spans_clusters_shows_its_state_and_is_cancelled_by_deletion(team, region):
    def resource(name, **spec):
        return {
            "apiVersion": "spanloom.io/v1alpha1",
            "kind": "SpanloomJob",
            "metadata": {"name": name},
            "spec": spec,
        }

    def status(name, state):
        return eventually(
            lambda: (s := team.get(SPANLOOM_JOBS, name).get("status", {})).get("state") == state and s
        )

    team.site.kubectl("apply", "-f-", given=resource("wide", **sleeper(gpus=32)))
    team.create(SPANLOOM_JOBS, resource("next", gpus=8, image="trainer", command=["true"]))
    team.create(SPANLOOM_JOBS, resource("wrong", gpus=8, prioritie=1))
    deep = json.dumps(resource("deep", gpus=8, template="X")).replace(
        '"X"', '{"a":' * 1500 + "1" + "}" * 1500
    )
    assert "created" in team.site.kubectl("create", "-f-", given=deep)
    team.create(SPANLOOM_JOBS, resource("theirs", gpus=8, tenant="other"))
    running = status("wide", "running")
    assert set(running["nodes"].split(", ")) == {"a/a0", "a/a1", "b/b0", "b/b1"}
    assert [each["type"] for each in running["conditions"] if each["status"] == "True"] == [
        "Accepted",
        "Running",
    ]
    header, row = team.site.kubectl("get", "spanloomjob", "wide").splitlines()
    assert header.split() == ["NAME", "STATE", "GPUS", "JOB", "AGE", "WHY"]
    assert row.split()[:4] == ["wide", "running", "32", running["id"]]
    assert "priority" in status("wrong", "rejected")["message"]
    assert "belong to default" in status("theirs", "rejected")["message"]
    eventually(lambda: "64 levels" in team.site.kubectl("get", "sj/deep"))
    team.site.kubectl("delete", "sj/deep")
    with pytest.raises(ApiError, match="cannot change"):
        team.api.call("PATCH", f"{SPANLOOM_JOBS}/wide", {"spec": {"image": "other"}})

    team.delete(f"{SPANLOOM_JOBS}/wide")
    region.wait_for(running["id"], "cancelled")
    assert "condition met" in team.site.kubectl(
        "wait", "--for=condition=Complete", "--timeout=200s", "sj/next"
    )
