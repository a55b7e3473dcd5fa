"""A stand-in for the kubelets of one cluster: it runs each pod's first container as a real process.

The image's name sets how the start goes: `missing` never pulls, `unready` never passes its probe, `slow`
pulls only while `pulls` is set, and so does `throttled`, which reports an error meanwhile. A container with
no command only waits to be deleted. Each pod has a loopback address of its own, at which its readiness probe
is run. As a real kubelet does, it keeps to the grace of the first delete, even through a forced one. It also
reports an exit before the pod's phase, and a pod's process 1 gets no signal that it has no handler for.
"""

import base64
import contextlib
import hashlib
import http.client
import json
import math
import os
import queue
import re
import signal
import socket
import ssl
import subprocess
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tests.support.certificates import certificate
from tests.support.kube import ApiError
from tests.support.kubelet_exec import Exec

_TROUBLES = (OSError, http.client.HTTPException, ApiError, ValueError)
_STEP_S = 0.05
_SANDBOX_S = 0.3  # from a container's exit until its pod has ended
_OVERFLOW = 'Usage of EmptyDir volume "scratch" exceeds the limit "1Mi". '
_DEADLINE = "Pod was active on the node longer than the specified deadline"
_BOUND_PODS = "/api/v1/pods?watch=1&fieldSelector=spec.nodeName!="


def digest_of(image):
    return "sha256:" + hashlib.sha256(image.encode()).hexdigest()


class Kubelet:
    def __init__(self, api, folder, namespaces, subnet):
        self._api, self._folder, self._namespaces, self._subnet = api, folder, namespaces, subnet
        folder.mkdir()
        self.nodes = []
        self.dead_nodes = set()  # whose pods nothing looks after
        self.pulls = threading.Event()
        self.pulls.set()
        self._pods = {}  # by UID
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._log_handler())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate(folder), folder / "tls.key")
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port

    def __enter__(self):
        for work in (self._server.serve_forever, self._watch, self._renew_leases):
            threading.Thread(target=work, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        for pod in list(self._pods.values()):
            pod.send(signal.SIGKILL)

    def running(self):
        """The names of the pods whose processes are alive."""
        return {pod.name for pod in list(self._pods.values()) if pod.process and pod.process.poll() is None}

    def _is_printing(self, name):
        return any(
            pod.name == name and pod.logging and pod.logging.is_alive() for pod in list(self._pods.values())
        )

    def overflow(self, name):
        """Evicts a pod for its storage limit. If it then exits with 0, only an event says so."""
        next(pod for pod in list(self._pods.values()) if pod.name == name).stop_for("Evicted", _OVERFLOW)

    def _watch(self):
        while not self._closing.is_set():
            # With no version, a watch begins with every pod that there is.
            with (
                contextlib.suppress(*_TROUBLES),
                self._api.open("GET", _BOUND_PODS, timeout_s=600) as lines,
            ):
                for event in map(json.loads, lines):
                    if event["type"] != "ERROR":
                        self._notice(event["object"], gone=event["type"] == "DELETED")
            time.sleep(0.2)

    def _notice(self, pod, gone):
        metadata = pod["metadata"]
        if metadata["namespace"] not in self._namespaces or pod["spec"].get("nodeName") not in self.nodes:
            return
        if metadata["uid"] not in self._pods and not gone:
            self._pods[metadata["uid"]] = _Pod(self, pod, self._free_address())
        if known := self._pods.get(metadata["uid"]):
            known.resize(pod["spec"]["containers"][0].get("resources", {}))
            known.deletions.put(0 if gone else metadata.get("deletionGracePeriodSeconds"))

    def _free_address(self):
        taken = {pod.address for pod in self._pods.values() if not pod.is_over}
        return next(address for host in range(1, 255) if (address := f"{self._subnet}.{host}") not in taken)

    def _renew_leases(self):
        """Or a cluster that has a node controller would find the nodes dead."""
        leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
        while not self._closing.wait(10):
            spec = {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}
            for node in self.nodes:
                with contextlib.suppress(*_TROUBLES):
                    try:
                        self._api.call("PATCH", f"{leases}/{node}", {"spec": spec})
                    except ApiError:
                        self._api.call("POST", leases, {"metadata": {"name": node}, "spec": spec})

    def _log_handler(self):
        kubelet = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                name = url.path.split("/")[3]  # /containerLogs/NAMESPACE/POD/CONTAINER
                follows = parse_qs(url.query).get("follow") == ["true"]
                self.send_response(200)
                self.end_headers()
                with contextlib.suppress(OSError), (kubelet._folder / f"{name}.log").open("rb") as log:
                    while follows and kubelet._is_printing(name):
                        self.wfile.write(log.read())
                        time.sleep(_STEP_S)
                    self.wfile.write(log.read())

            def do_POST(self):
                url = urlsplit(self.path)
                name = url.path.split("/")[3]  # /exec/NAMESPACE/POD/CONTAINER
                pod = next(pod for pod in list(kubelet._pods.values()) if pod.name == name)
                variables = {"PATH": os.environ["PATH"]} | pod._variables()
                with contextlib.suppress(OSError):
                    Exec(self, parse_qs(url.query, keep_blank_values=True), variables).serve()

            def log_message(self, *_):
                pass

        return Handler


class _Pod:
    def __init__(self, kubelet, pod, address):
        self.address = "127.0.0.1" if pod["spec"].get("hostNetwork") else address
        self.is_over = False
        self._kubelet, self._pod, self._container = kubelet, pod, pod["spec"]["containers"][0]
        self.name = pod["metadata"]["name"]
        self._namespace = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        self.deletions = queue.SimpleQueue()  # each update's grace, or None
        self.process = self.logging = None
        self._kill_at_s = None
        self._reported, self._reporting = None, threading.RLock()
        threading.Thread(target=self._live, daemon=True).start()

    def send(self, number):
        if self.process and self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                if (
                    number == signal.SIGKILL
                    or self._pod["spec"].get("shareProcessNamespace")
                    or self._handles(number)
                ):
                    os.killpg(self.process.pid, number)

    def _handles(self, number):
        caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(caught[1], 16) >> (number - 1) & 1

    def stop_for(self, reason, message):
        metadata = self._pod["metadata"]
        subject = {"kind": "Pod"} | {key: metadata[key] for key in ("name", "namespace", "uid")}
        event = {"involvedObject": subject, "reason": reason, "message": message}
        self._kubelet._api.call(
            "POST", f"{self._namespace}/events", event | {"metadata": {"generateName": "e"}}
        )
        self.send(signal.SIGTERM)

    def resize(self, resources):
        """The scheduler counts a running container's old requests until its status has the new ones."""
        with self._reporting:
            if resources != self._container.get("resources", {}):
                self._container["resources"] = resources
                if self._reported:
                    self._report(*self._reported)

    def _live(self):
        if self._container["image"] == "throttled":
            self._report("Pending", {"waiting": {"reason": "ErrImagePull", "message": "pull QPS exceeded"}})
        while (
            not self._kubelet.pulls.is_set()
            and self._container["image"] in ("slow", "throttled")
            and not self._deleted(_STEP_S)
        ):
            pass
        if self._kill_at_s is None:
            self._start()
        if self.process:
            self._see_out()
        while not self._deleted(60):
            pass
        self.is_over = True
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._pod["metadata"]["uid"]}}
        self._call("DELETE", "", options)

    def _start(self):
        if self._container["image"] == "missing":
            return self._report(
                "Pending", {"waiting": {"reason": "ErrImagePull", "message": "manifest unknown"}}
            )
        try:
            variables = self._variables()
        except ApiError as error:
            return self._report(
                "Pending", {"waiting": {"reason": "CreateContainerConfigError", "message": str(error)}}
            )
        if command := [*self._container.get("command", ()), *self._container.get("args", ())]:
            self.process = subprocess.Popen(
                [_expand(word, variables) for word in command],
                env={"PATH": os.environ["PATH"]} | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            log = (self._kubelet._folder / f"{self.name}.log").open("wb", buffering=0)
            self.logging = threading.Thread(target=_stamp, args=(self.process.stdout, log), daemon=True)
            self.logging.start()
        ready = self._container["image"] != "unready" and "readinessProbe" not in self._container
        return self._report("Running", {"running": {}}, ready)

    def _see_out(self):
        probe, was_ready = self._container.get("readinessProbe"), False
        deadline_s = time.monotonic() + self._pod["spec"].get("activeDeadlineSeconds", math.inf)
        is_late = False
        while (code := self.process.poll()) is None:
            if not is_late and (is_late := time.monotonic() >= deadline_s):
                self.stop_for("DeadlineExceeded", _DEADLINE)
            if probe and _passes(probe, self.address) != was_ready:
                was_ready = not was_ready
                self._report("Running", {"running": {}}, was_ready)
            if self._deleted(_STEP_S) and time.monotonic() >= self._kill_at_s:
                self.send(signal.SIGKILL)
        self.logging.join(1)
        self.is_over = True
        ending = {"exitCode": code if code >= 0 else 128 - code, "reason": "Error" if code else "Completed"}
        self._report("Running", {"terminated": ending})
        time.sleep(_SANDBOX_S)
        why = {"reason": "DeadlineExceeded", "message": _DEADLINE} if is_late else {}
        self._report("Failed" if code or is_late else "Succeeded", {"terminated": ending}, False, why)

    def _deleted(self, wait_s):
        """Waits for news unless the pod is already done with, and acts on it."""
        with contextlib.suppress(queue.Empty):
            is_done = self._kill_at_s is not None and (
                self.process is None or self.process.poll() is not None
            )
            grace_s = self.deletions.get(timeout=0 if is_done else wait_s)
            while self._pod["spec"]["nodeName"] in self._kubelet.dead_nodes:
                time.sleep(_STEP_S)
            if grace_s is not None and self._kill_at_s is None:
                self.send(signal.SIGTERM)
                self._kill_at_s = time.monotonic() + grace_s
        return self._kill_at_s is not None

    def _variables(self):
        annotations = self._pod["metadata"].get("annotations", {})
        fields = {f"metadata.annotations['{key}']": value for key, value in annotations.items()}
        fields["status.podIP"] = self.address
        variables = {}
        for variable in self._container.get("env", ()):
            source = variable.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                data = self._kubelet._api.call("GET", f"{self._namespace}/secrets/{secret['name']}")["data"]
                value = base64.b64decode(data[secret["key"]]).decode()
            elif source:
                value = fields.get(source["fieldRef"]["fieldPath"], "")
            else:
                value = _expand(variable.get("value", ""), variables)
            variables[variable["name"]] = value
        return variables

    def _report(self, phase, state, ready=False, why=None):
        name, image = self._container["name"], self._container["image"]
        container = {"name": name, "image": image, "imageID": f"{image}@{digest_of(image)}", "state": state}
        readiness = {"type": "Ready", "status": str(ready), "reason": "" if ready else "ContainersNotReady"}
        with self._reporting:
            self._reported = phase, state, ready, why
            container |= {
                "ready": ready,
                "restartCount": 0,
                "resources": self._container.get("resources", {}),
            }
            status = {
                "phase": phase,
                "podIP": self.address,
                "podIPs": [{"ip": self.address}],
                "conditions": [{"type": "PodScheduled", "status": "True"}, readiness],
                "containerStatuses": [container],
            }
            self._call("PATCH", "/status", {"status": status | (why or {})})

    def _call(self, method, tail, body):
        while not self._kubelet._closing.is_set():
            try:
                self._kubelet._api.call(method, f"{self._namespace}/pods/{self.name}{tail}", body)
                return
            except _TROUBLES as error:
                if isinstance(error, ApiError) and error.status in (404, 409):
                    return
                time.sleep(0.2)


def _stamp(output, log):
    """Writes each line as `timestamps=true` gives it."""
    with output, log:
        for line in output:
            log.write(datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z ").encode() + line)


def _passes(probe, address):
    try:
        if get := probe.get("httpGet"):
            with contextlib.closing(
                http.client.HTTPConnection(address, get["port"], timeout=60)
            ) as connection:
                connection.request("GET", get["path"])
                return connection.getresponse().status < 400
        socket.create_connection((address, probe["tcpSocket"]["port"])).close()
    except _TROUBLES:
        return False
    return True


def _expand(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)
