"""Real Kubernetes control planes on loopback: API servers that share one etcd, each with its scheduler."""

import base64
import json
import os
import secrets
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.support.certificates import certificate
from tests.support.conda import installed
from tests.support.nats import free_port

_PATIENCE_S = 300


def programs():
    """The folder with etcd, kube-apiserver, kube-scheduler and helm."""
    return installed("kubernetes-1.34", "kubernetes-server 1.34.*", "etcd", "kubernetes-helm")


def kubectl():
    return installed("kubectl-1.34", "kubernetes-client 1.34.*") / "kubectl"


class ApiError(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body}")
        self.status = status


class Api:
    """A blocking client. PATCH is a JSON merge patch."""

    def __init__(self, url, context, token=None):
        self.url, self._token = url, token
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        self._opener = urllib.request.build_opener(*handlers)

    def open(self, method, path, body=None, timeout_s=60):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            return self._opener.open(request, timeout=timeout_s)
        except urllib.error.HTTPError as error:
            with error:
                raise ApiError(error.code, error.read().decode()) from None

    def call(self, method, path, body=None):
        with self.open(method, path, body) as response:
            return json.load(response)

    def items(self, path):
        return self.call("GET", path)["items"]


class Cluster:
    """Any cluster, by the current context of its administrator's kubeconfig."""

    def __init__(self, name, folder, kubeconfig):
        self.name, self.folder, self.kubeconfig = name, folder, Path(kubeconfig)
        config = yaml.safe_load(self.kubeconfig.read_text())

        def entry(kind, name):
            return next(each[kind] for each in config[f"{kind}s"] if each["name"] == name)

        current = entry("context", config["current-context"])
        self._cluster, user = entry("cluster", current["cluster"]), entry("user", current["user"])
        self.url = self._cluster["server"]
        context = ssl.create_default_context(cafile=self._file(self._cluster, "certificate-authority"))
        if "token" not in user:
            context.load_cert_chain(self._file(user, "client-certificate"), self._file(user, "client-key"))
        self.api = Api(self.url, context, user.get("token"))

    def write_kubeconfig(self, path, token):
        return write_kubeconfig(path, self._cluster, token)

    def _file(self, entry, key):
        if key in entry:
            return entry[key]
        path = self.folder / key
        path.touch(0o600)
        path.write_bytes(base64.b64decode(entry[f"{key}-data"]))
        return path


def write_kubeconfig(path, cluster, token):
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path.touch(0o600)
    path.write_text(json.dumps(config))
    return path


class ControlPlane(Cluster):
    def __init__(self, name, folder, etcd_url):
        folder, token = folder / name, secrets.token_hex(16)
        folder.mkdir()
        self._etcd_url, self._port = etcd_url, free_port()
        self.certificate, self.key = certificate(folder), folder / "tls.key"
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": str(self.certificate),
        }
        super().__init__(name, folder, write_kubeconfig(folder / "admin.kubeconfig", cluster, token))
        self._server = self._scheduler = self._controllers = None

    def start_server(self):
        self._server = _spawn(
            self.folder,
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--etcd-prefix=/{self.name}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self._port}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            "--allow-privileged",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            "--kubelet-preferred-address-types=InternalIP",
            # Both need controllers that are not run.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )

    def wait_until_ready(self):
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                self.api.open("GET", "/readyz").close()
                return self.api.call("GET", "/api/v1/namespaces/default")
            except (OSError, ApiError) as error:
                if self._server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"kube-apiserver did not start: see {self.folder}") from error
                time.sleep(0.1)

    def kill_server(self):
        _kill(self._server)

    def start_scheduler(self):
        """And the controllers that free claims, count quotas and budgets, collect garbage and make pods."""
        config = self.folder / "scheduler.json"
        settings = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig), "qps": 2000, "burst": 2000},
            "leaderElection": {"leaderElect": False},
        }
        config.write_text(json.dumps(settings))
        self._scheduler = _spawn(self.folder, "kube-scheduler", f"--config={config}", "--secure-port=0")
        self._controllers = _spawn(
            self.folder,
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=resource-claim-controller,resourcequota-controller,garbage-collector-controller",
            "--controllers=disruption-controller",
            "--controllers=job-controller,deployment-controller,replicaset-controller",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def kill_scheduler(self):
        _kill(self._scheduler)
        _kill(self._controllers)


@contextmanager
def control_planes(folder, names, *, schedulers=True):
    """Yields a ready ControlPlane for each name, by name."""
    folder = Path(folder)
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = _spawn(
        folder,
        "etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
        "--unsafe-no-fsync",
        "--experimental-watch-progress-notify-interval=500ms",  # watches time out without it
    )
    planes = {}
    try:
        for name in names:
            planes[name] = ControlPlane(name, folder, clients)
            planes[name].start_server()
        for plane in planes.values():
            plane.wait_until_ready()
            if schedulers:
                plane.start_scheduler()
        yield planes
    finally:
        for plane in planes.values():
            plane.kill_scheduler()
            plane.kill_server()
        _kill(etcd)


def _spawn(folder, program, *arguments):
    with (folder / f"{program}.log").open("ab") as log:
        # With heaps this small, Go's default would collect garbage many times a second.
        environment = os.environ | {"GOGC": "300"}
        return subprocess.Popen([programs() / program, *arguments], stdout=log, stderr=log, env=environment)


def _kill(process):
    if process:
        process.kill()
        process.wait(timeout=_PATIENCE_S)
