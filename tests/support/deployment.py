"""Gateways and edges as real processes, started as they are when deployed."""

import contextlib
import http.client
import json
import os
import subprocess
import sys

from spanloom_schemas.log.packing import FORMAT_VERSION
from tests.support.nats import free_port
from tests.support.up import TWO_HALLS, User, eventually

TOKEN = "the-admins-test-token"
STREAM = "spanloom-small"

# Another version is this one, told that it knows formats up to another number. That tests the rules of an
# upgrade; tests/compat tests what the formats differ in.
_AS_VERSION = """
from spanloom_schemas.log import packing
packing.FORMAT_VERSION = {0}
from spanloom.cli import main
main()
"""


class Api:
    def __init__(self, port):
        self.port = port

    def call(self, method, path, body=None, *, key=None, timeout_s=15):
        """Returns the status and the body, or (None, None) if there is no answer."""
        headers = {"Authorization": f"Bearer {TOKEN}"} | ({"Idempotency-Key": key} if key else {})
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout_s)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            content = response.read()
            is_json = response.headers.get_content_subtype() in ("json", "problem+json")
            return response.status, json.loads(content) if is_json else content
        return None, None

    def until(self, status, *request, **options):
        def answer():
            given, content = self.call(*request, **options)
            return given == status and [content]

        return eventually(answer)[0]

    def get(self, path):
        return self.until(200, "GET", path)

    def submit(self, name, **spec):
        return self.until(201, "POST", "/v1/jobs", {"name": name, "gpus": 1} | spec, key=name)["id"]

    def wait_for(self, job, state):
        return eventually(lambda: (record := self.get(f"/v1/jobs/{job}"))["state"] == state and record)

    def leads(self):
        return b"\nspanloom_gateway_leads 1.0" in self.get("/metrics")

    def export(self):
        return self.get("/v1/audit/export").splitlines()

    def records(self):
        return [line["body"] for line in map(json.loads, self.export()) if "hash" in line]


class Deployment:
    """Starts gateways and edges, each with its log in a file in `folder`."""

    def __init__(self, folder, replicas=1, **policy):
        self.folder = folder
        self.user = User(folder)
        self.user.env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")  # the code that the tests import
        self._replicas = replicas
        self._processes = []
        self.user.write("region.json", TWO_HALLS | {"policy": policy})
        (folder / "token").write_text(TOKEN)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()
        self.user.close()

    def start_gateway(self, nats_url, version=FORMAT_VERSION):
        port = free_port()
        options = ("--token-file", "token", "--port", port, "--replicas", self._replicas)
        process = self._start(version, "gateway", "region.json", "--nats-url", nats_url, *options)
        process.api = Api(port)
        return process

    def gateway(self, nats_url, version=FORMAT_VERSION):
        """Starts a gateway, returns it once it is ready, and points the command line at it."""
        process = self.start_gateway(nats_url, version)
        eventually(lambda: process.poll() is not None or process.api.call("GET", "/readyz")[0] == 200)
        assert process.poll() is None, process.log.read_text()
        self.user.env |= {"SPANLOOM_URL": f"http://127.0.0.1:{process.api.port}", "SPANLOOM_TOKEN": TOKEN}
        return process

    def edge(self, nats_url, cluster, version=FORMAT_VERSION):
        options = ("--cluster", cluster, "--nats-url", nats_url, "--data", cluster)
        return self._start(version, "edge", "region.json", *options)

    def _start(self, version, *arguments):
        program = ("-m", "spanloom") if version == FORMAT_VERSION else ("-c", _AS_VERSION.format(version))
        log = self.folder / f"{arguments[0]}-{len(self._processes)}.log"
        with log.open("w") as output:
            command = [sys.executable, *program, *map(str, arguments)]
            process = subprocess.Popen(command, cwd=self.folder, env=self.user.env, stderr=output)
        process.log = log
        self._processes.append(process)
        return process
