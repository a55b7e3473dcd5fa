"""A whole region over Kubernetes: NATS, a gateway, and for each cluster an edge under the chart's RBAC."""

import contextlib
import json
import os
import re
import ssl
import subprocess
import sys
from functools import partial

import yaml

from tests.support import kube_nodes, up
from tests.support.kube import Api, ApiError, Cluster, control_planes, kubectl, programs
from tests.support.kube_operators import STAND_IN_KINDS
from tests.support.kubelet import Kubelet
from tests.support.nats import NatsServer, free_port

# Kubeconfigs of two clusters that exist already, such as kind's, separated as in PATH.
KUBECONFIGS_VARIABLE = "SPANLOOM_TEST_KUBECONFIGS"
SYSTEM, JOBS, OTHERS = "spanloom-test", "spanloom-test-jobs", "spanloom-test-others"
TEAM = "spanloom-test-team"  # has opted in to the front door, in cluster `a`
DRA = "/apis/resource.k8s.io/v1"
PODS = f"/api/v1/namespaces/{JOBS}/pods"
CLAIMS = f"{DRA}/namespaces/{JOBS}/resourceclaims"
SERVICES = f"/api/v1/namespaces/{JOBS}/services"
POLICIES = f"/apis/networking.k8s.io/v1/namespaces/{JOBS}/networkpolicies"
BUDGETS = f"/apis/policy/v1/namespaces/{JOBS}/poddisruptionbudgets"
ENDED = ("succeeded", "failed", "cancelled")

_CHART = up.REPOSITORY / "deploy/helm/spanloom-edge"
_TOKEN = "the-admins-test-token"
_PATIENCE_S = 300
_LEASE_S = 90  # so that an edge which is frozen by a test, or starved by the machine, keeps it


eventually = partial(up.eventually, patience_s=_PATIENCE_S)


@contextlib.contextmanager
def two_clusters(folder):
    if given := os.environ.get(KUBECONFIGS_VARIABLE):
        for name in "ab":
            (folder / name).mkdir()
        yield {
            name: Cluster(name, folder / name, path)
            for name, path in zip("ab", given.split(os.pathsep), strict=True)
        }
    else:
        with control_planes(folder, "ab") as planes:
            yield planes


class Service:
    """A `spanloom` command that runs until it is stopped."""

    def __init__(self, log, *arguments):
        self.log = log
        with log.open("ab") as output:
            command = [sys.executable, "-m", "spanloom", *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def says(self, words):
        return words in self.log.read_text()

    def stop(self):
        self.process.terminate()
        return self.process.wait(_PATIENCE_S)

    def kill(self):
        self.process.kill()
        self.process.wait(_PATIENCE_S)


class Site:
    """One cluster with its edge. What it makes in the cluster, it removes again."""

    def __init__(self, cluster, region, stack):
        self.name, self.cluster, self.api = cluster.name, cluster, cluster.api
        self._region, self._stack = region, stack
        for namespace in (SYSTEM, JOBS, OTHERS, TEAM):
            self._ensure("/api/v1/namespaces", {"metadata": {"name": namespace}})
            self._ensure(f"/api/v1/namespaces/{namespace}/serviceaccounts", {"metadata": {"name": "default"}})
        for definition in STAND_IN_KINDS if self.name == "a" else ():
            self.make("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        self._file, self._kubeconfig = self._install_chart()
        subnet = f"127.0.{1 + 'ab'.index(self.name)}"
        self.kubelet = stack.enter_context(
            Kubelet(self.api, cluster.folder / "kubelet", (JOBS, OTHERS, TEAM), subnet)
        )
        self.edge = None
        self.edges = []

    def add_node(self, name, dra=False, labels=None):
        self.kubelet.nodes.append(name)
        self.make(
            "/api/v1/nodes", kube_nodes.node(name, dra=dra, kubelet_port=self.kubelet.port, labels=labels)
        )
        for each in kube_nodes.slices(name) if dra else ():
            self._ensure(f"{DRA}/deviceclasses", kube_nodes.device_class(each["spec"]["driver"]))
            self.make(f"{DRA}/resourceslices", each)

    def make(self, path, body):
        self.api.call("POST", path, body)
        self._stack.callback(self.remove, f"{path}/{body['metadata']['name']}")

    def remove(self, path):
        try:
            self.api.call("DELETE", path)
        except ApiError as error:
            if error.status != 404:
                raise

    def launch_edge(self, **changes):
        if self.edges and all(edge.process.poll() is not None for edge in self.edges):
            self._shorten_lease()
        stem = self.cluster.folder / f"edge-{len(self.edges)}"
        stem.with_suffix(".json").write_text(json.dumps(self._file | changes))
        options = ("--kubeconfig", self._kubeconfig, "--nats-url", self._region.nats.url)
        options += ("--data", self.cluster.folder / "edge-data")
        edge = Service(stem.with_suffix(".log"), "edge", "--kubernetes", stem.with_suffix(".json"), *options)
        self.edges.append(edge)
        self._stack.callback(edge.kill)
        return edge

    def start_edge(self, **changes):
        self.edge = self.launch_edge(**changes)
        eventually(lambda: self.edge.says("has found") or self.edge.process.poll() is not None)
        assert self.edge.process.poll() is None, self.edge.log.read_text()

    def as_edge(self):
        return Cluster(self.name, self.cluster.folder, self._kubeconfig).api

    def kubectl(self, *arguments, given=None):
        """Returns what it prints, errors included."""
        kubeconfig = self.cluster.kubeconfig
        options = (f"--kubeconfig={kubeconfig}", f"--cache-dir={self.cluster.folder / 'kubectl'}", "-n", TEAM)
        printed = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command, text = (
            [kubectl(), *options, *arguments],
            given if isinstance(given, str) else json.dumps(given),
        )
        return subprocess.run(command, input=text, timeout=_PATIENCE_S, **printed).stdout

    def pods(self, job=None):
        """Those that hold something, or might: all but the ones that have ended."""
        pods = self.api.items(PODS + (f"?labelSelector=spanloom.io/job%3D{job}" if job else ""))
        return [pod for pod in pods if pod["status"]["phase"] not in ("Succeeded", "Failed")]

    def change_node(self, name, **spec):
        self.api.call("PATCH", f"/api/v1/nodes/{name}", {"spec": spec})

    def set_ready(self, node, status):
        ready = {"status": {"conditions": [{"type": "Ready", "status": status}]}}
        self.api.call("PATCH", f"/api/v1/nodes/{node}/status", ready)

    def gated(self, job=None):
        return [pod for pod in self.pods(job) if pod["spec"].get("schedulingGates")]

    def is_clean(self):
        kept = (item for kind in (SERVICES, POLICIES) for item in self.api.items(kind))
        is_kept = any("spanloom.io/edge" in item["metadata"].get("annotations", {}) for item in kept)
        return not (
            self.pods()
            or self.api.items(CLAIMS)
            or self.api.items(BUDGETS)
            or is_kept
            or self.kubelet.running()
        )

    def _shorten_lease(self):
        """A dead edge's Lease still has to run out, but that takes a second."""
        path = f"/apis/coordination.k8s.io/v1/namespaces/{SYSTEM}/leases/{self._file['lease']['name']}"
        self.api.call("PATCH", path, {"spec": {"leaseDurationSeconds": 1}})

    def _ensure(self, path, body):
        try:
            self.api.call("POST", path, body)
        except ApiError as error:
            if error.status != 409:
                raise

    def _install_chart(self):
        """Applies the chart's RBAC. Gives its edge file, and a kubeconfig for its service account."""
        values = {
            "region": "west",
            "cluster": self.name,
            "mode": "active",
            "namespaces": {"*": JOBS},
            "discovery": {"node_selector": kube_nodes.POOL, "tolerations": [kube_nodes.TAINT]},
            "links": [{"peer": "b" if self.name == "a" else "a", "gbps": 800}],
            "templates": {"host_network": True},
            "frontDoor": {"namespaces": {TEAM: "default"} if self.name == "a" else {}},
            "settings": {
                "advertise": {"address": "127.0.0.1", "listen": "127.0.0.1", "port": free_port()},
                "rendezvous_port": 21000,  # below the ports that the kernel gives out
                **{"pull_timeout_s": 1, "ready_timeout_s": 1, "abandon_after_s": 1, "keep_service_s": 1},
            },
        }
        command = [programs() / "helm", "template", "edge", _CHART, "--namespace", SYSTEM, "--values", "-"]
        rendered = subprocess.run(
            command, input=json.dumps(values), text=True, stdout=subprocess.PIPE, check=True
        )
        documents = [document for document in yaml.safe_load_all(rendered.stdout) if document]
        for document in documents:
            kind, namespace = document["kind"], document["metadata"].get("namespace")
            if kind in ("ServiceAccount", "CustomResourceDefinition") or "Role" in kind or "Policy" in kind:
                group = "/api/v1" if kind == "ServiceAccount" else f"/apis/{document['apiVersion']}"
                plural = re.sub("ys$", "ies", f"{kind.lower()}s")
                self.make(f"{group}{f'/namespaces/{namespace}' if namespace else ''}/{plural}", document)
        request = {"spec": {"expirationSeconds": 7200}}
        token = self.api.call("POST", f"/api/v1/namespaces/{SYSTEM}/serviceaccounts/edge/token", request)
        kubeconfig = self.cluster.write_kubeconfig(
            self.cluster.folder / "edge.kubeconfig", token["status"]["token"]
        )
        file = next(each["data"]["edge.yaml"] for each in documents if "edge.yaml" in each.get("data", {}))
        file = yaml.safe_load(file)
        file["lease"]["duration_s"] = _LEASE_S
        return file, kubeconfig


class Region:
    def __init__(self, folder, clusters, stack):
        self.folder, self._stack, self._logs = folder, stack, 0
        self.nats = NatsServer(folder / "nats")
        self._port = free_port()
        self.api = Api(f"http://127.0.0.1:{self._port}", ssl.create_default_context(), _TOKEN)
        self.start_log()
        self.sites = [Site(cluster, self, stack) for cluster in clusters.values()]
        self.a, self.b = self.sites

    def start_log(self):
        """NATS with an empty store, and a gateway on it."""
        self._logs += 1
        self.nats.folder = self.folder / f"nats-{self._logs}"
        self.nats.start()
        self._stack.callback(self.nats.kill)
        region = {
            "region": "west",
            "clusters": [{"name": "a"}, {"name": "b"}],
            "tenants": [{"name": "default", "edges": {"a": ["a", "b"]}}],
            "spine": [{"between": ["a", "b"], "gbps": 800}],
            "storage": [{"name": "checkpoints", "claims": {"a": "checkpoints"}}],
            "policy": {"silent_after_s": 600, "hold_timeout_s": _PATIENCE_S},
        }
        (self.folder / "region.json").write_text(json.dumps(region))
        (self.folder / "token").write_text(_TOKEN)
        options = ("--nats-url", self.nats.url, "--token-file", self.folder / "token", "--port", self._port)
        options += ("--archive", self.folder / f"archive-{self._logs}")
        self.gateway = Service(self.folder / "gateway.log", "gateway", self.folder / "region.json", *options)
        self._stack.callback(self.gateway.kill)

    def fits(self, **job):
        try:
            return self.api.call("POST", "/v1/plans", {"name": "plan"} | job)["fits"]
        except (OSError, ApiError):
            return False

    def submit(self, name="train", **job):
        return self.api.call("POST", "/v1/jobs", {"name": name} | job)["id"]

    def job(self, job):
        return self.api.call("GET", f"/v1/jobs/{job}")

    def wait_for(self, job, state, runs=0):
        def reached():
            record = self.job(job)
            assert record["state"] == state or record["state"] not in ENDED, record
            return record["state"] == state and len(record["runs"]) >= runs and record

        return eventually(reached)

    def cancel(self, job):
        self.api.call("DELETE", f"/v1/jobs/{job}")
        eventually(lambda: self.job(job)["state"] in ENDED)

    def events(self, kind, job=None):
        with self.api.open("GET", "/v1/audit/export") as lines:
            records = [json.loads(line) for line in lines]
        events = (event for record in records for event in record.get("body", {}).get("events", ()))
        return [
            e for e in events if e["type"] == f"{kind}.v1" and job in (None, e.get("attempt", {}).get("job"))
        ]

    def command(self, *arguments):
        return self.spawn(*arguments, stdout=subprocess.PIPE, text=True)

    def spawn(self, *arguments, **how):
        environment = os.environ | {"SPANLOOM_URL": self.api.url, "SPANLOOM_TOKEN": _TOKEN}
        command = [sys.executable, "-m", "spanloom", *arguments]
        return subprocess.Popen(command, env=environment, **how)
