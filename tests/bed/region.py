"""Spanloom on the bed, installed by the steps of docs/how-to/install.md, and what the tests do with it."""

import base64
import contextlib
import json
import os
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bed.machines.layout import HALL_A, HALLS, NATS_HOST, bed_folder
from tests.support.certificates import certificate
from tests.support.charts import DEPLOY, secret_text
from tests.support.kube import Api, ApiError
from tests.support.up import User, eventually

PATIENCE_S = 300
IMAGE = "spanloom:0.1.0"
ENDED = "succeeded", "failed", "cancelled", "rejected"
JOBS = "spanloom-jobs"
REGION = {
    "region": "west",
    "clusters": [{"name": hall.name} for hall in HALLS],
    "tenants": [{"name": "owner", "floor": {"gpus": 16}}, {"name": "borrower"}],
    "storage": [{"name": "shared", "claims": {hall.name: "shared" for hall in HALLS}}],
}
_HUB = HALL_A.nodes[0].address
_NATS_PORT = 30422


def run(*command, text=None):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def kubectl(hall, *arguments, namespace="spanloom", text=None):
    options = f"--kubeconfig={hall.kubeconfig}", "-n", namespace
    return run("kubectl", *options, *arguments, text=text)


def get(hall, *what, namespace="spanloom"):
    return json.loads(kubectl(hall, "get", *what, "--output=json", namespace=namespace))


def helm(hall, *arguments, text=None):
    options = f"--kubeconfig={hall.kubeconfig}", "--namespace=spanloom", "--wait", f"--timeout={PATIENCE_S}s"
    return run("helm", *arguments, *options, text=text)


def apply(hall, *objects, namespace="spanloom"):
    listed = {"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1"} | each for each in objects]}
    kubectl(hall, "apply", "--filename=-", namespace=namespace, text=json.dumps(listed))


def wait_until(holds):
    return eventually(holds, every_s=0.5, patience_s=PATIENCE_S)


class Region:
    def __init__(self):
        self.folder = bed_folder() / "region"
        self.shared = self.folder / "shared"
        self.user = User(self.folder)
        self._authority = self.folder / "tls.crt"

    def install(self):
        """May be repeated, so that one bed serves many runs of the tests."""
        if not self.folder.exists():
            self.shared.mkdir(parents=True)
            certificate(
                self.folder, f"DNS:{NATS_HOST}", "DNS:spanloom-gateway-nats.spanloom.svc", f"IP:{_HUB}"
            )
        for hall in HALLS:
            self._prepare(hall)
        self.install_gateway(REGION)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.install_edge, HALLS))
        (port,) = get(HALL_A, "service/spanloom-gateway")["spec"]["ports"]
        url = f"https://{_HUB}:{port['nodePort']}"
        token = secret_text(get(HALL_A, "secret/spanloom-gateway-credentials"), "token")
        self.user.env |= {
            "SPANLOOM_URL": url,
            "SPANLOOM_TOKEN": token,
            "SPANLOOM_CA_FILE": str(self._authority),
        }
        self._api = Api(url, ssl.create_default_context(cafile=self._authority), token)

    def install_gateway(self, region):
        nats = {
            "service": {"type": "NodePort", "nodePort": _NATS_PORT},
            "externalAddress": f"{NATS_HOST}:{_NATS_PORT}",
            "tls": {"secret": "tls", "privateCa": True},
        }
        values = {"region": region, "nats": nats, "tls": {"secret": "tls"}, "service": {"type": "NodePort"}}
        _install(HALL_A, "spanloom-gateway", values)

    def install_edge(self, hall):
        url = secret_text(get(HALL_A, f"secret/spanloom-gateway-edge-{hall.name}-nats"), "url")
        apply(hall, _secret("spanloom-nats", {"url": url, "ca.crt": self._authority.read_text()}))
        values = {
            "region": REGION["region"],
            "cluster": hall.name,
            "mode": "active",
            "nats": {"privateCa": True},
            "namespaces": {"*": JOBS},
            "links": [{"peer": other.name, "gbps": 400} for other in HALLS if other != hall],
            "discovery": {"node_selector": {"pool": "spanloom"}},
            # Away from the nodes that the tests drain and break.
            "nodeSelector": {"kubernetes.io/hostname": hall.nodes[0].name},
            # Each is a minute by default.
            "settings": {"not_ready_s": 5, "abandon_after_s": 5},
        }
        _install(hall, "spanloom-edge", values)

    def get(self, path):
        """Tries again while no gateway answers."""

        def answer():
            with contextlib.suppress(OSError, ApiError):
                return self._api.call("GET", path)

        return wait_until(answer)

    def free_gpus(self):
        clusters = self.get("/v1/region")["clusters"]
        return sum(pool["free_gpus"] for cluster in clusters for pool in cluster["pools"])

    def submit(self, **job):
        return Job(self, self.user.submit(**{"tenant": "borrower", "image": IMAGE} | job))

    def train(self, name, **job):
        """Submits worker.py, and returns the job once it has done some steps."""
        name = f"{name}-{os.getpid()}"
        (self.shared / name).mkdir()
        (self.shared / name).chmod(0o777)
        program = {"command": ["python", "-c", Path(__file__).with_name("worker.py").read_text()]}
        program |= {"env": {"NAME": name}, "storage": {"shared": "/shared"}, "gpus_per_worker": 8}
        job = self.submit(name=name, **program | job)
        job.wait_for_steps(run=0)
        return job

    def _prepare(self, hall):
        """Makes what the manual expects of a cluster: namespaces, a certificate and storage."""
        apply(hall, *({"kind": "Namespace", "metadata": {"name": name}} for name in ("spanloom", JOBS)))
        files = {"tls.crt": "tls.crt", "tls.key": "tls.key", "ca.crt": "tls.crt"}
        apply(hall, _secret("tls", {key: (self.folder / name).read_text() for key, name in files.items()}))
        access = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        claim = access | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": "shared"}
        volumes = [
            _volume("shared", access | {"hostPath": {"path": str(self.shared)}}),
            {"kind": "PersistentVolumeClaim", "metadata": {"name": "shared"}, "spec": claim},
        ]
        apply(hall, *volumes, namespace=JOBS)
        apply(hall, _DISKS, *(_disk(node, index) for node in hall.nodes for index in range(4)))


class Job:
    def __init__(self, region, record):
        self._region, self.id = region, record["id"]
        self._folder = region.shared / record["name"]

    def record(self):
        return self._region.get(f"/v1/jobs/{self.id}")

    def wait_for(self, state):
        def reached():
            record = self.record()
            assert record["state"] == state or record["state"] not in ENDED, record
            return record["state"] == state and record

        return wait_until(reached)

    def workers(self):
        return self.record()["runs"][-1]["workers"]

    def steps(self, rank=0):
        """Returns the steps that this worker has done in each run."""
        files = sorted(self._folder.glob(f"steps-*-{rank}"), key=lambda file: int(file.name.split("-")[1]))
        return [list(map(int, file.read_text().split())) for file in files]

    def wait_for_steps(self, run, more=15):
        def done():
            record = self.record()
            assert record["state"] not in ENDED, record
            return sum(map(len, self.steps()[run : run + 1]))

        before = done()
        wait_until(lambda: done() >= before + more)

    def finish(self):
        (self._folder / "finish").touch()
        return self.wait_for("succeeded")


_DISKS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "disks", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": "kubernetes.io/no-provisioner",
    "volumeBindingMode": "WaitForFirstConsumer",
}


def _disk(node, index):
    (folder := node.folder / f"disk-{index}").mkdir(exist_ok=True)
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]}
    spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": "disks", "local": {"path": str(folder)}}
    spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
    return _volume(f"{node.name}-{index}", spec)


def _volume(name, spec):
    spec = {"capacity": {"storage": "20Gi"}} | spec
    return {"kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}


def _secret(name, texts):
    data = {key: base64.b64encode(text.encode()).decode() for key, text in texts.items()}
    return {"kind": "Secret", "metadata": {"name": name}, "data": data}


def _install(hall, chart, values):
    helm(hall, "upgrade", "--install", chart, DEPLOY / "helm" / chart, "--values=-", text=json.dumps(values))
