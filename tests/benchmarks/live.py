"""A live region on loopback: NATS, a gateway and a local edge for each cluster, each a process."""

import asyncio
import contextlib
import json
import re
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.halls import region_file
from tests.support.deployment import TOKEN, Api
from tests.support.nats import NatsServer, free_port

_PATIENCE_S = 300
_CONNECTIONS = 64


class Live:
    def __init__(self, folder, nats_url, port, gateway, edges):
        self.folder, self.nats_url, self.api = folder, nats_url, Api(port)
        self.gateway, self.edges = gateway, edges

    def call(self, method, path, body=None):
        status, content = self.api.call(method, path, body, timeout_s=_PATIENCE_S)
        if status not in (200, 201):
            raise RuntimeError(f"{method} {path} gave {status}: {content}")
        return content

    def wait_until(self, holds, what, every_s=0.1):
        deadline_s = time.monotonic() + _PATIENCE_S
        while not holds():
            if time.monotonic() > deadline_s or self.gateway.poll() is not None:
                raise RuntimeError(f"never {what}:\n{(self.folder / 'log').read_text()[-2000:]}")
            time.sleep(every_s)

    def settle(self, queued=0):
        """Waits until every job that has not ended runs, but for this many."""

        def is_settled():
            jobs = self.call("GET", "/v1/region")["jobs"]
            in_motion = any(jobs.get(state) for state in ("starting", "checkpointing", "stopping"))
            return not in_motion and jobs.get("queued", 0) == queued

        self.wait_until(is_settled, "settled")

    def submit_all(self, jobs):
        """Gives their ids."""
        return [json.loads(body)["id"] for body in self.send_all([submission(job) for job in jobs])]

    def cancel_all(self, ids):
        self.send_all([request("DELETE", f"/v1/jobs/{job}") for job in ids])

    def send_all(self, requests, connections=_CONNECTIONS):
        """As fast as they are answered. Gives the answers' bodies."""
        bodies, waiting = [None] * len(requests), enumerate(requests)

        async def send_some():
            async with self.connect() as send:
                for at, data in waiting:
                    bodies[at] = await send(data)

        async def send():
            await asyncio.gather(*(send_some() for _ in range(connections)))

        asyncio.run(send())
        return bodies

    @contextlib.asynccontextmanager
    async def connect(self):
        """A client library would take as much of the machine as the gateway does."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.api.port)

        async def send(data):
            writer.write(data)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0]))
            if not head.startswith(b"HTTP/1.1 20"):
                raise RuntimeError(f"the gateway said {body.decode()}")
            return body

        with contextlib.closing(writer):
            yield send


def request(method, path, body=None, *headers):
    data = b"" if body is None else json.dumps(body).encode()
    lines = [f"{method} {path} HTTP/1.1", "Host: 127.0.0.1", f"Authorization: Bearer {TOKEN}", *headers]
    return "\r\n".join([*lines, f"Content-Length: {len(data)}", "", ""]).encode() + data


def submission(job):
    return request("POST", "/v1/jobs", job, f"Idempotency-Key: {secrets.token_hex(16)}")


def used_cpu_s(*processes):
    """Their own, and that of the forks which have ended."""
    return sum(sum(psutil.Process(each.pid).cpu_times()[:4]) for each in processes)


def peak_mb(process):
    """psutil has no peak on Linux. A process that has ended has none either."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    if not found:
        raise ProcessLookupError(process.pid)
    return int(found[1]) * 1024 / 1e6


def live_region(where, gateway_module="spanloom"):
    return live_region_from(region_file(where), gateway_module)


@contextlib.contextmanager
def live_region_from(file, gateway_module="spanloom"):
    """Yields once every cluster has reported."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, port = Path(name), free_port()
        nats = NatsServer(folder / "nats")
        nats.start()
        stack.callback(nats.kill)
        log = stack.enter_context((folder / "log").open("w"))
        (folder / "region.json").write_text(json.dumps(file))
        (folder / "token").write_text(TOKEN)

        def start(module, service, *options):
            arguments = [service, folder / "region.json", "--nats-url", nats.url, *options]
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-m", module, *arguments], stderr=log)
            )
            stack.callback(process.kill)
            return process

        options = ("--token-file", folder / "token", "--port", str(port), "--archive", folder / "archive")
        gateway = start(gateway_module, "gateway", *options)
        clusters = [each["name"] for each in file["clusters"]]
        edges = [start("spanloom", "edge", "--cluster", own, "--data", folder / own) for own in clusters]
        live = Live(folder, nats.url, port, gateway, edges)

        def all_reported():
            status, region = live.api.call("GET", "/v1/region")
            return status == 200 and all(cluster["state"] == "ready" for cluster in region["clusters"])

        live.wait_until(all_reported, "ready")
        yield live
