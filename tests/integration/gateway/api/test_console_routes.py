"""The routes behind the console, on a real gateway."""

import asyncio
import json
import time
from pathlib import Path

import psutil
import pytest

from spanloom_gateway.api.console import pages
from spanloom_gateway.api.routes import offload
from spanloom_gateway.core import effort
from spanloom_gateway.runtime.history import compaction, replayer
from spanloom_gateway.runtime.log import reader
from spanloom_gateway.runtime.log.live import Retention
from spanloom_schemas.log.observations import HealthChanged
from tests.support.callers import issue, shared_gateway
from tests.support.connected import connected
from tests.support.log_builder import SUBJECTS
from tests.support.running_gateway import RunningGateway, ScriptedEdge, eventually


@pytest.fixture
async def edge(nats_server):
    async with ScriptedEdge(nats_server.url) as edge:
        yield edge


@pytest.fixture
async def gateway(nats_server, edge):
    async with shared_gateway(nats_server.url) as gateway:
        await gateway.reach(await edge.report())
        yield gateway


def replay_processes():
    return [each for each in psutil.Process().children() if "replay_worker" in " ".join(each.cmdline())]


async def names(gateway, query, **headers):
    found, cursor = [], ""
    while cursor is not None:
        status, page = await gateway.call("GET", f"/v1/roster?{query}&cursor={cursor}", **headers)
        assert status == 200, page
        found += (job["name"] for job in page["jobs"])
        cursor = page["next"]
    return found


async def placed(gateway, name, **spec):
    job = await gateway.submit(name, **spec)

    async def is_placed():
        return (await gateway.get(f"/v1/jobs/{job}"))["state"] == "starting"

    await eventually(is_placed)
    return job


async def test_every_route_gives_for_the_past_what_it_gave_then(gateway, edge):
    await gateway.reach(await edge.observe(HealthChanged("a", "a1", "faulty", 3)))
    job = await placed(gateway, "old", tenant="zebra")
    paths = ["position", "region", "tenants", "clusters/a/map", "holdings", "roster", f"jobs/{job}/detail"]
    then = {path: await gateway.get(f"/v1/{path}") for path in [*paths, f"jobs/{job}/story"]}
    assert then["clusters/a/map"]["troubles"] == [{"node": "a1", "condition": "faulty", "gpus": [3]}]
    assert then["holdings"]["holdings"][0]["parts"] == [{"cluster": "a", "nodes": ["a0"], "gpu_sets": [0]}]

    await gateway.call("DELETE", f"/v1/jobs/{job}")
    await gateway.reach(await edge.observe(HealthChanged("a", "a1", "healthy", 3)))
    later = await placed(gateway, "new", tenant="zebra")
    for point in (f"at={then['position']['sequence']}", f"at_s={then['position']['at_s']}"):
        past = {path: await gateway.get(f"/v1/{path}?{point}") for path in then}
        for answers in (past, then):  # a running job's GPU time goes with the clock, and not with the log
            answers[f"jobs/{job}/detail"]["why"]["gpu_time"] = None
        assert past == then
        assert (await gateway.call("GET", f"/v1/jobs/{later}/detail?{point}"))[0] == 404
    assert all([await gateway.get(f"/v1/{path}") != answer for path, answer in then.items()])
    assert (await gateway.get("/v1/region?at=0"))["clusters"] == []
    for query, status in {"at=9999": 422, "at=1&at_s=1": 400, "at=-1": 400, "at_s=nan": 400}.items():
        assert (await gateway.call("GET", f"/v1/region?{query}"))[0] == status


async def test_pages_that_run_out_of_time_still_give_every_job_once(gateway, monkeypatch):
    monkeypatch.setattr(pages, "_PAGE_S", 0)
    for name, tenant in [("Alpha", "zebra"), ("beta", "research/llm"), ("alphabet", "research-two")]:
        await placed(gateway, name, tenant=tenant, gpus=2)
    await gateway.submit("gamma", tenant="zebra", gpus=16)
    assert await names(gateway, "order=newest") == ["gamma", "alphabet", "beta", "Alpha"]
    assert await names(gateway, "text=ALPHA") == ["Alpha", "alphabet"]
    assert await names(gateway, "tenant=research") == ["beta"]
    assert await names(gateway, "stage=waiting") == ["gamma"]
    assert await names(gateway, "state=queued") == ["gamma"]
    assert "the nearest is 'zebra'" in (await gateway.call("GET", "/v1/roster?tenant=zebar"))[1]["detail"]
    assert [job["name"] for job in (await gateway.get("/v1/jobs?name=Alpha"))["jobs"]] == ["Alpha"]


async def test_a_member_learns_no_name_of_another_tenants_now_or_then(gateway):
    theirs = await placed(gateway, "secret", tenant="zebra")
    await placed(gateway, "own", tenant="research/llm")
    then = (await gateway.get("/v1/position"))["sequence"]
    member = await issue(gateway, "mia", "research")
    for point in ("", f"at={then}"):
        assert await names(gateway, point, **member) == ["own"]
        for path in ("holdings", "tenants", "roster"):
            status, answer = await gateway.call("GET", f"/v1/{path}?{point}", **member)
            assert status == 200
            assert not any(word in json.dumps(answer) for word in ("secret", "zebra", theirs))
        assert (await gateway.call("GET", f"/v1/jobs/{theirs}/story?{point}", **member))[0] == 404


async def test_a_detail_is_the_same_when_a_fork_works_it_out(gateway, monkeypatch):
    jobs = [await placed(gateway, "first", tenant="zebra"), await gateway.submit(tenant="zebra", gpus=16)]
    here = [(await gateway.get(f"/v1/jobs/{job}/detail"))["why"]["job"] for job in jobs]
    monkeypatch.setattr(effort, "MAX_INLINE_STEPS", -1)
    details = await asyncio.gather(*(gateway.get(f"/v1/jobs/{job}/detail") for job in jobs))
    assert [detail["why"]["job"] for detail in details] == here
    assert not replay_processes()


async def test_a_plan_and_its_refusal_are_the_same_when_a_fork_works_them_out(gateway, monkeypatch):
    bodies = [{"name": "j", "gpus": 8, "tenant": tenant} for tenant in ("zebra", "nobody")]
    here = [await gateway.call("POST", "/v1/plans", body) for body in bodies]
    monkeypatch.setattr(effort, "MAX_INLINE_STEPS", -1)
    assert [await gateway.call("POST", "/v1/plans", body) for body in bodies] == here
    assert [status for status, _ in here] == [200, 422]


@pytest.mark.parametrize("path", ["alarms", "health?readings=false", "calendar"])
async def test_a_view_that_proves_long_leaves_the_gateways_thread(gateway, edge, monkeypatch, path):
    await gateway.reach(await edge.observe(HealthChanged("a", "a1", "faulty", 3)))
    hours = {"from_s": time.time() + 86400, "to_s": time.time() + 90000}
    entry = {"name": "launch", "booking": {"tenant": "zebra", "gpus": 8}} | hours
    assert (await gateway.call("POST", "/v1/calendar", entry))[0] == 201
    forks, run_in_fork = [], offload.run_in_fork
    monkeypatch.setattr(offload, "run_in_fork", lambda work: forks.append(work) or run_in_fork(work))
    here = await gateway.get(f"/v1/{path}")
    assert not forks
    monkeypatch.setattr(effort, "MAX_INLINE_STEPS", -1)
    assert (await gateway.get(f"/v1/{path}"), len(forks)) == (here, 1)


async def test_a_position_waits_for_the_log_to_move(gateway):
    now = (await gateway.get("/v1/position"))["sequence"]
    waiting = asyncio.create_task(gateway.get(f"/v1/position?after={now}"))
    assert not (await asyncio.wait([waiting], timeout=0.2))[0]
    await gateway.submit(tenant="zebra")
    assert (await waiting)["sequence"] > now


async def test_replay_takes_turns_outlives_its_process_and_ends_with_the_gateway(nats_server, monkeypatch):
    monkeypatch.setattr(replayer, "_TURN_S", 0)
    monkeypatch.setattr(reader, "_MAX_ENTRIES", 2)
    monkeypatch.setattr(reader, "_PULL", reader._PULL.replace(b'"batch":512', b'"batch":2'))
    async with RunningGateway(nats_server.url) as gateway:
        for number in range(8):
            await gateway.submit(f"j{number}")
        details = []

        async def is_replayed():
            status, answer = await gateway.call("GET", "/v1/position?at=7")
            details.append(answer.get("detail"))
            return status == 200 and answer["sequence"] == 7

        await eventually(is_replayed)
        assert details[0].startswith("replay has reached record ")
        (process,) = replay_processes()
        process.kill()
        assert await gateway.get("/v1/position?at=0") == {"sequence": 0, "at_s": 0}
        await eventually(is_replayed)
    assert not replay_processes()


async def test_the_past_reaches_into_the_archive(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "_EVERY_S", 0.05)
    gateway = RunningGateway(nats_server.url)
    gateway.settings["retention"] = Retention(tmp_path / "archive", snapshot_every=5)
    async with gateway, connected(nats_server.url) as connection:
        await gateway.submit("first")
        then = (await gateway.get("/v1/position"))["sequence"]
        for number in range(20):
            await gateway.submit(f"j{number}")

        async def is_purged():
            return (await connection.jetstream.stream_info(SUBJECTS.stream)).state.first_seq > then

        await eventually(is_purged)
        assert await names(gateway, f"at={then}") == ["first"]


async def test_the_files_come_with_a_strict_policy_and_nothing_else_is_served(gateway):
    async with gateway.http.get("/console/main.js") as response:
        assert response.content_type == "text/javascript"
        assert "unsafe" not in response.headers["Content-Security-Policy"]
    assert (await gateway.call("GET", "/console/main.js", If_None_Match=response.headers["ETag"]))[0] == 304
    for name in ("missing.js", Path(pages.__file__).name):
        assert (await gateway.call("GET", f"/console/{name}"))[0] == 404
