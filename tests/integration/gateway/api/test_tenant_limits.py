"""What one tenant uses up through the API is gone for that tenant alone."""

import asyncio
import contextlib
import gc
import json
import time

import aiohttp
import pytest
from aiohttp import web

from spanloom_gateway.api.auth import limits
from spanloom_gateway.api.routes import events
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_gateway.runtime.history.replayer import Replayer
from spanloom_gateway.runtime.log.live import Retention
from tests.support.callers import issue, shared_gateway
from tests.support.running_gateway import PATIENCE_S, RunningGateway, eventually


@pytest.fixture
async def gateway(nats_server):
    async with shared_gateway(nats_server.url) as running:
        running.zoe, running.zed = await issue(running, "zoe", "zebra"), await issue(running, "zed", "zebra")
        running.mia = await issue(running, "mia", "research/llm")
        yield running


@pytest.fixture
async def many(gateway):
    """A session with no limit on its connections."""
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{gateway.port}", connector=connector) as session:
        yield session


async def next_job(response):
    async with asyncio.timeout(PATIENCE_S):
        while not (line := await response.content.readline()).startswith(b"data: "):
            assert line
    return json.loads(line[6:])["events"][0]["job"]


async def test_a_tenants_streams_shut_out_nobody_else_and_share_their_work(gateway, many, monkeypatch):
    filtered, visible_events = [], events.visible_events
    monkeypatch.setattr(events, "visible_events", lambda *given: filtered.append(1) or visible_events(*given))
    async with contextlib.AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(many.get("/v1/events", headers=gateway.zoe))
            for _ in range(limits.MAX_STREAMS)
        ]
        async with many.get("/v1/events", headers=gateway.zed) as refusal:
            assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
            assert (await refusal.json())["detail"] == "tenant zebra may have 128 streams open at most"
        others = await stack.enter_async_context(many.get("/v1/events", headers=gateway.mia))
        zoes, mias = await gateway.submit(headers=gateway.zoe), await gateway.submit(headers=gateway.mia)
        assert {await next_job(stream) for stream in streams} == {zoes}
        assert await next_job(others) == mias
        assert len(filtered) <= 4  # two entries, for two kinds of reader

    async def opens():
        async with many.get("/v1/events", headers=gateway.zed) as stream:
            return stream.status == 200

    await eventually(opens)


@pytest.mark.parametrize("recent_bytes", [0, 1500])
async def test_a_stream_that_is_behind_the_shared_entries_misses_nothing(gateway, monkeypatch, recent_bytes):
    monkeypatch.setattr(events, "_MAX_RECENT_BYTES", recent_bytes)
    monkeypatch.setattr(events, "_PIECE_BYTES", 1)
    ids = [await gateway.submit(headers=gateway.zoe) for _ in range(8)]
    async with gateway.http.get("/v1/events?since=0", headers=gateway.zoe) as stream:
        seen = [await next_job(stream) for _ in ids]
        ids += [await gateway.submit(headers=gateway.zoe) for _ in range(8)]
        assert seen + [await next_job(stream) for _ in range(8)] == ids


async def test_a_tenants_long_polls_hold_only_so_much(gateway, many, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 4 * 64 * 1024)
    path = f"/v1/position?after={(await gateway.get('/v1/position'))['sequence']}"
    polls = [asyncio.ensure_future(many.get(path, headers=gateway.zoe)) for _ in range(5)]
    (refused,), waiting = await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED)
    assert refused.result().status == 429
    await gateway.submit(headers=gateway.mia)
    assert [(await poll).status for poll in waiting] == [200] * 4


async def test_a_tenant_that_has_written_too_much_can_still_cancel(gateway, monkeypatch):
    monkeypatch.setattr(limits, "LOG_BYTES_PER_S", 100)
    monkeypatch.setattr(limits, "LOG_BURST_BYTES", 30_000)
    large = {"name": "j", "gpus": 8, "env": {"A": "a" * 20_000}}
    job = await gateway.submit(headers=gateway.zoe, **large)
    async with gateway.http.post("/v1/jobs", json=large, headers=gateway.zed) as refusal:
        assert (refusal.status, 60 < int(refusal.headers["Retry-After"]) <= 102) == (429, True)
    await gateway.submit(headers=gateway.mia, **large)
    assert (await gateway.call("DELETE", f"/v1/jobs/{job}", **gateway.zoe))[0] == 200


@pytest.mark.parametrize(
    ("service", "method", "sent", "most"),
    [
        (Gateway, "execute", ("POST", "/v1/jobs", {"name": "j", "gpus": 1, "array": 1024}), 1),
        (Gateway, "execute", ("POST", "/v1/jobs", {"name": "j", "gpus": 1, "array": 31}), 4),
        (Replayer, "ask", ("GET", "/v1/region?at=1"), 1),
    ],
)
async def test_another_tenant_passes_a_backlog(gateway, monkeypatch, service, method, sent, most):
    arrived, is_open, serve = [], asyncio.Event(), getattr(service, method)

    async def stalled(*given):
        arrived.append(given)
        if len(arrived) <= most:
            await is_open.wait()
        return await serve(*given)

    async def is_full():
        return len(arrived) >= most

    monkeypatch.setattr(service, method, stalled)
    backlog = asyncio.gather(*(gateway.call(*sent, **gateway.zoe) for _ in range(6)))
    await eventually(is_full)
    assert (await gateway.call(*sent, **gateway.mia))[0] < 300
    assert len(arrived) == most + 1
    is_open.set()
    assert max(status for status, _ in await backlog) < 300


async def test_the_replicas_of_a_schedule_are_charged_as_any_others(gateway, monkeypatch):
    asked, queued_for = [], limits.Meter.queued_for
    monkeypatch.setattr(
        limits.Meter, "queued_for", lambda *given: asked.append(given[2]) or queued_for(*given)
    )

    def schedule(replicas):
        return {"schedule": {"windows": [{"start": "08:00", "end": "09:00", "replicas": replicas}]}}

    job = await gateway.submit(headers=gateway.zoe, kind="service", **schedule(20))
    assert (await gateway.call("PATCH", f"/v1/jobs/{job}", schedule(30), **gateway.zoe))[0] == 200
    assert asked == [21, 31]


async def test_a_tenant_rests_for_as_long_as_it_has_held_the_thread_and_others_do_not():
    allowances, turns = limits.Limits(1), []

    async def work(meter, name, busy_s):
        await meter.pace()
        turns.append((name, time.monotonic()))
        time.sleep(busy_s)  # noqa: ASYNC251

    def request(name, busy_s):
        meter = limits.Meter([allowances.named(name)])
        return meter.run(work(meter, name, busy_s))

    await asyncio.gather(*(request("greedy", 0.1) for _ in range(3)), request("calm", 0))
    assert [name for name, _ in turns] == ["greedy", "calm", "greedy", "greedy"]
    assert turns[-1][1] - turns[0][1] >= 0.34  # twice the first two turns, less the burst


async def test_a_cancelled_request_gives_back_its_places():
    service, allowance = limits.Service("s", places=2), limits.Limits(1).named("t")

    async def hold(places, until):
        async with limits.Meter([allowance]).queued_for(service, places):
            await until.wait()

    never, now = asyncio.Event(), asyncio.Event()
    tasks = [asyncio.ensure_future(limits.Meter().run(hold(places, never))) for places in (1, 2)]
    await asyncio.sleep(0.01)
    for task in tasks:
        task.cancel()
    now.set()
    await asyncio.wait_for(hold(2, now), PATIENCE_S)


async def test_a_cancelled_job_is_answered_for_though_it_is_forgotten_before_the_callers_turn(nats_server):
    gateway = RunningGateway(nats_server.url)
    gateway.settings["retention"] = Retention(max_finished_jobs=100)
    async with gateway:
        zoe = await issue(gateway, "zoe", "default")
        array = await gateway.submit(array=1024, headers=zoe)
        cancel = asyncio.ensure_future(gateway.call("DELETE", f"/v1/jobs/{array}", **zoe))
        while not cancel.done():
            await gateway.submit()  # each may forget finished jobs
        assert (cancel.result()[0], cancel.result()[1]["state"]) == (200, "cancelled")


@pytest.mark.parametrize("fault", [{}, {"workers": 3}, {"wrong": 1}], ids=["taken", "refused", "malformed"])
async def test_a_request_is_freed_without_a_garbage_collection(gateway, fault):
    def requests():
        return sum(isinstance(each, web.Request) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        for _ in range(20):
            await gateway.call("POST", "/v1/jobs", {"name": "j", "gpus": 8} | fault, **gateway.zoe)
        assert requests() <= 2  # a connection keeps its last
    finally:
        gc.enable()
