"""How soon one tenant's job starts on a real `spanloom up`, while another's member floods it.

The member ignores `Retry-After`. Both tenants share one cluster, and a ceiling keeps half of it free. Each
flood runs twice: the first pass fills what the gateway keeps by design, and the second must add little.
"""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from spanloom import Client, RefusalError
from tests.benchmarks.figures import Figure, percentile
from tests.support.nats import free_port
from tests.support.up import TWO_HALLS, User

_FLOOD_S = 8
_PATIENCE_S = 120
_REGION = TWO_HALLS | {
    "clusters": [{"name": "a", "levels": [], "nodes": [{"names": "n[0-127]", "profile": "node"}]}],
    "spine": [],
    "tenants": [{"name": "flood", "ceiling": {"gpus": 512}}, {"name": "calm"}],
}
_SMALL = {"name": "x", "gpus": 1}
_ENV = {f"V{at}": "v" * 100 for at in range(2000)}
_MODEL = {"parameters": 70 * 10**9, "layers": 80, "hidden": 8192, "sequence": 4096, "global_batch": 4096}


class _Flooder:
    """One connection of the member's. A client library would take as much of the machine as the gateway."""

    def __init__(self, reader, writer, token, statuses):
        self._reader, self._writer, self._token, self._statuses = reader, writer, token, statuses

    def send(self, method, path, data=b""):
        head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self._token}\r\n"
        self._writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)

    async def call(self, method, path, data=b""):
        self.send(method, path, data)
        head = await self._reader.readuntil(b"\r\n\r\n")
        self._statuses[int(head.split()[1])] += 1
        return await self._reader.readexactly(int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0]))

    async def submit(self, data):
        return json.loads(await self.call("POST", "/v1/jobs", data)).get("id")

    async def read_for_ever(self):
        while await self._reader.read(2**16):
            pass


def _repeat(method, path, body=None):
    data = b"" if body is None else json.dumps(body, separators=(",", ":")).encode()
    return lambda flooder, at: flooder.call(method, path.format(at=at), data)


def _submit_and_cancel(spec, after_s=0):
    data = json.dumps(spec, separators=(",", ":")).encode()

    async def act(flooder, at):
        if job := await flooder.submit(data.replace(b'"x"', b'"x%d"' % at, 1)):  # a service's name is unique
            await asyncio.sleep(after_s)
            await flooder.call("DELETE", f"/v1/jobs/{job}")

    return act


async def _follow_events(flooder, at):
    if at % 4 == 0:
        return await _submit_and_cancel(_SMALL)(flooder, at)
    flooder.send("GET", "/v1/events?since=0" if at % 2 else "/v1/events")
    return await flooder.read_for_ever()


async def _never_read(flooder, _):
    for _ in range(8):
        flooder.send("GET", "/v1/jobs?limit=1000")
    await asyncio.Event().wait()


async def _ask_about_a_job(flooder, at):
    spec = {"name": "x", "gpus": 8, "command": ["sh", "-c", "head -c 1000000 /dev/zero"]}
    if job := await flooder.submit(json.dumps(spec).encode()):
        for route in ("why", "detail", "story", "logs") * 4:
            await flooder.call("GET", f"/v1/jobs/{job}/{route}")


# Each with its number of connections.
_FLOODS = {
    "small jobs": (256, _submit_and_cancel(_SMALL)),
    "arrays of 1,024": (16, _submit_and_cancel(_SMALL | {"array": 1024})),
    "services of 10,000": (2, _submit_and_cancel(_SMALL | {"kind": "service", "replicas": 10_000}, 0.5)),
    "arrays of 64 with 17,000 variables": (
        16,
        _submit_and_cancel(
            _SMALL | {"array": 64, "command": ["true"], "env": {f"V{at}": "" for at in range(17_000)}}, 1
        ),
    ),
    "arrays of 64 with 220 kB of variables": (
        4,
        _submit_and_cancel(_SMALL | {"array": 64, "command": ["true"], "env": _ENV}, 1),
    ),
    "jobs of 220 kB": (32, _submit_and_cancel(_SMALL | {"image": "x", "env": _ENV})),
    "templates of 60,000 values": (8, _submit_and_cancel(_SMALL | {"template": {"x": [""] * 60_000}})),
    "bodies that are wrong at their end": (
        64,
        _repeat("POST", "/v1/jobs", _SMALL | {"template": {"x": [0] * 120_000}, "wrong": 0}),
    ),
    "plans with a model": (
        64,
        _repeat("POST", "/v1/plans", {"name": "x", "gpus": 512, "min_gpus": 8, "model": _MODEL}),
    ),
    "listings": (256, _repeat("GET", "/v1/jobs?limit=1000")),
    "listings that it never reads": (512, _never_read),
    "searches of the console": (256, _repeat("GET", "/v1/roster?text=none")),
    "questions about the past": (128, _repeat("GET", "/v1/region?at={at}")),
    "explanations and output": (32, _ask_about_a_job),
    "event streams": (400, _follow_events),
    "health reports": (256, _repeat("GET", "/v1/health")),
    "scrapes": (256, _repeat("GET", "/metrics")),
    "tiny requests on 2,000 connections": (2000, _repeat("GET", "/v1/identity")),
}


def measure(floods=tuple(_FLOODS)):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(User(Path(folder))) as user:
        port = free_port()
        up = user.up(user.write("region.json", _REGION), "--data", "data", port=port)
        url, gateway = f"http://127.0.0.1:{port}", _listener(up, port)
        admin = Client(url, (user.home / "data/admin.token").read_text().strip(), timeout_s=_PATIENCE_S)
        calm, token = Client(url, _token(admin, "calm"), timeout_s=_PATIENCE_S), _token(admin, "flood")
        yield Figure("Start with no flood, p50", percentile([_start_ms(calm) for _ in range(20)], 50), "ms")
        times_ms, answers = {name: [] for name in floods}, {name: Counter() for name in floods}
        peaks_mib = [0, 0]
        for turn, name in itertools.product((0, 1), floods):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                flood = pool.apply_async(_flood, (name, port, token))
                while not flood.ready():
                    times_ms[name].append(_start_ms(calm))
                    peaks_mib[turn] = max(peaks_mib[turn], gateway.memory_info().rss / 2**20)
                answers[name] += flood.get()
            _cancel_all(admin)
        for name, times in times_ms.items():
            counts = ", ".join(f"{count:,} of {status}" for status, count in sorted(answers[name].items()))
            what = f"Start during {name}, p99 of {len(times)}" + (f" ({counts})" if counts else "")
            yield Figure(what, percentile(times, 99), "ms", ("under", 1000))
        yield Figure("The gateway's most memory in the first pass", peaks_mib[0], "MiB")
        yield Figure(
            "  and in the second, against that", peaks_mib[1] / peaks_mib[0], "times", ("under", 1.1)
        )


def _token(admin, tenant):
    request = {"holder": tenant, "grants": [{"role": "member", "tenant": tenant}]}
    return admin.call("POST", "/v1/tokens", dict, request)["token"]


def _listener(up, port):
    parent = psutil.Process(up.pid)
    processes = (parent, *parent.children(recursive=True))
    return next(each for each in processes if any(c.laddr.port == port for c in each.net_connections()))


def _start_ms(client):
    """From before the submission until the client sees that the job's process has started."""
    began_s = time.monotonic()
    job = client.submit({"name": "calm", "gpus": 1, "command": ["true"]})
    while client.job(job).state in ("queued", "starting") and time.monotonic() < began_s + _PATIENCE_S:
        time.sleep(0.01)
    return 1000 * (time.monotonic() - began_s)


def _cancel_all(admin):
    for state in ("queued", "starting", "running"):
        for job in list(admin.jobs(tenant="flood", state=state)):
            if not (job.array or job.service):
                with contextlib.suppress(RefusalError):  # it has ended meanwhile
                    admin.cancel(job)


def _flood(name, port, token):
    """Returns how many answers had each status."""
    (connections, act), statuses, counter = _FLOODS[name], Counter(), itertools.count(1)

    async def send():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while not reader.at_eof():
                await act(_Flooder(reader, writer, token, statuses), next(counter))

    async def send_all():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(send() for _ in range(connections))), _FLOOD_S)

    asyncio.run(send_all())
    return statuses
