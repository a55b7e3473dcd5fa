"""Copying a pod's log goes on after a break with nothing lost or repeated."""

import asyncio
import contextlib
from types import SimpleNamespace

import msgspec

from spanloom_edge.backends.kubernetes.client.objects import Pod
from spanloom_edge.backends.kubernetes.controllers import logs
from spanloom_edge.backends.kubernetes.controllers.logs import LogCollector, Unstamper
from spanloom_edge.runtime.logs.store import LogStore
from spanloom_schemas.wire.assignments import LogRequest
from tests.support.edge_parts import attempt

STREAM = (
    b"2026-01-01T00:00:00.000000001Z one\n"
    b"2026-01-01T01:00:00.5+01:00 two\n"
    b"2026-01-01T00:00:00.500000000Z 2026-01-01T00:00:00Z same time\n"
    b"2026-01-01T00:00:00.499999000Z crossed\n"
    b"2026-01-01T00:00:00.500001000Z \n"
    b"unable to retrieve container logs for containerd://0123456789\n"
    b"2026-01-01T00:00:01Z open"
)


def test_a_break_at_any_byte_changes_nothing():
    for cut in range(len(STREAM) + 1):
        first = Unstamper(0, 0)
        stored = [piece for at in range(cut) for piece in first.feed(STREAM[at : at + 1])]
        last_ns = stored[-1][0] if stored else 0
        last_bytes = sum(len(data) for time_ns, data in stored if time_ns == last_ns)
        stored += Unstamper(last_ns, last_bytes).feed(STREAM)
        text = b"".join(data for _, data in stored)
        assert text == b"one\ntwo\n2026-01-01T00:00:00Z same time\ncrossed\n\nopen", cut


def running_pod(**metadata):
    status = {"phase": "Running", "containerStatuses": [{"name": "worker", "state": {"running": {}}}]}
    metadata |= {"name": "p", "namespace": "n", "uid": "u"}
    return msgspec.convert({"metadata": metadata, "spec": {}, "status": status}, Pod), "worker"


async def test_a_polled_pod_is_followed_to_its_end_once_it_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_MAX_FOLLOWED", 0)
    monkeypatch.setattr(logs, "_POLL_S", 3600)
    worker, printed = (attempt("j"), 0), asyncio.Queue()
    sources = {worker: running_pod()}

    async def stream(*_, follow, **__):
        content = asyncio.StreamReader()
        content.feed_data(b"2026-01-01T00:00:01Z step 1\n" + b"2026-01-01T00:00:02Z last words\n" * follow)
        content.feed_eof()
        return contextlib.nullcontext(SimpleNamespace(content=content))

    store = LogStore(tmp_path, printed.put_nowait)
    context = SimpleNamespace(api=SimpleNamespace(lasting=SimpleNamespace(stream=stream)), core=None)
    collector = LogCollector(context, store, lambda: dict(sources))
    async with store, asyncio.timeout(20), asyncio.TaskGroup() as tasks:
        running = tasks.create_task(collector.run())
        await printed.get()
        sources[worker] = running_pod(deletionTimestamp="2026-01-01T00:01:00Z")
        await printed.get()
        assert (await store.read(LogRequest(*worker))).data == b"step 1\nlast words\n"
        running.cancel()
