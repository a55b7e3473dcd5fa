"""Every route, against a real gateway and NATS server."""

import asyncio
import json
import re

import aiohttp
import msgspec
import pytest

from spanloom_gateway.audit.reports import state_at
from spanloom_gateway.audit.verify import verify
from spanloom_schemas.log.observations import PartHeld
from spanloom_schemas.wire.assignments import LogReply, LogRequest
from tests.support.log_builder import SUBJECTS
from tests.support.running_gateway import RunningGateway, ScriptedEdge, eventually

JOB = {"name": "j", "gpus": 8}


@pytest.fixture
async def gateway(nats_server):
    async with RunningGateway(nats_server.url) as gateway:
        yield gateway


@pytest.fixture
async def edge(nats_server, gateway):
    async with ScriptedEdge(nats_server.url) as edge:
        await gateway.reach(await edge.report())
        yield edge


async def next_message(response):
    """The id and the data of the next server-sent event."""
    while (text := (await response.content.readuntil(b"\n\n")).decode()).startswith(":"):
        pass
    fields = dict(line.split(": ", 1) for line in text.strip().split("\n"))
    return int(fields["id"]), json.loads(fields["data"])


async def test_a_job_is_submitted_read_changed_and_cancelled(gateway):
    async with gateway.http.post("/v1/jobs", json=JOB) as response:
        record, path = await response.json(), response.headers["Location"]
    assert (response.status, record["state"], record["submitted_by"]) == (201, "queued", "admin")
    assert await gateway.get(path) == record
    status, changed = await gateway.call("PATCH", path, {"priority": 5, "suspended": True})
    assert (status, changed["priority"], changed["state"]) == (200, 5, "suspended")
    assert (await gateway.get(f"{path}/why"))["job"] == changed
    for _ in range(2):
        status, cancelled = await gateway.call("DELETE", path)
        assert (status, cancelled["state"]) == (200, "cancelled")
    assert (await gateway.call("PATCH", path, {"priority": 1}))[0] == 409


async def test_every_error_is_a_problem_document_and_writes_nothing(gateway, edge):
    head = await gateway.get("/v1/audit/head")
    for method, path, body, headers, status, says in [
        ("GET", "/v1/jobs", None, {"Authorization": "Bearer wrong"}, 401, "Bearer"),
        ("GET", "/v1/jobs", None, {"Authorization": "Bearer é"}, 401, "Bearer"),
        ("GET", "/v1/nowhere", None, {"Authorization": ""}, 401, "Bearer"),
        ("GET", "/%76%31/jobs", None, {"Authorization": ""}, 401, "Bearer"),
        ("GET", "/v1/nowhere", None, {}, 404, "/v1/nowhere"),
        ("GET", "/v1/jobs/none", None, {}, 404, "none"),
        ("GET", "/v1/jobs/%ff", None, {}, 404, "job"),
        ("DELETE", "/v1/jobs/none", None, {}, 404, "none"),
        ("PUT", "/v1/jobs", None, {}, 405, "GET, POST"),
        ("POST", "/v1/jobs", b"{", {}, 400, "JSON"),
        ("POST", "/v1/jobs", b"", {}, 400, "JSON"),
        ("POST", "/v1/jobs", json.dumps(JOB | {"priorty": 1}), {}, 400, "priority"),
        ("POST", "/v1/jobs", json.dumps(JOB | {"name": "\ud800"}), {}, 400, "name"),
        ("POST", "/v1/jobs", json.dumps(JOB | {"gpus": 10**9}), {}, 422, ""),
        ("POST", "/v1/jobs", json.dumps(JOB), {"Idempotency-Key": "k" * 300}, 400, "Idempotency-Key"),
        ("POST", "/v1/jobs", b" " * 300_000, {}, 413, "bytes"),
        ("GET", "/v1/jobs?limit=0", None, {}, 400, "limit"),
        ("GET", "/v1/jobs?limit=1&limit=2", None, {}, 400, "twice"),
        ("GET", "/v1/jobs?state=asleep", None, {}, 400, "asleep"),
        ("GET", "/v1/jobs?tenat=x", None, {}, 400, "tenat"),
        ("GET", "/v1/jobs?cursor=x", None, {}, 422, "cursor"),
        ("GET", "/v1/audit/export?since=99", None, {}, 422, "ends at record"),
        ("GET", "/v1/audit/usage?by=day,usr", None, {}, 400, "user"),
        ("GET", "/v1/audit/usage?from_s=2&to_s=1", None, {}, 400, "before"),
        ("GET", "/v1/events", None, {"Last-Event-ID": "x"}, 400, "Last-Event-ID"),
    ]:
        async with gateway.http.request(method, path, data=body, headers=headers) as response:
            assert (response.status, response.content_type) == (status, "application/problem+json"), path
            problem = await response.json()
        assert problem["status"] == status
        assert problem["code"]
        assert says in problem["detail"]
    assert await gateway.get("/v1/audit/head") == head


async def test_one_key_makes_one_job_however_the_requests_overlap(gateway):
    key = {"Idempotency-Key": "k"}
    (job,) = set(await asyncio.gather(*(gateway.submit(command=["a"], headers=key) for _ in range(20))))
    await gateway.call("PATCH", f"/v1/jobs/{job}", {"priority": 3})
    assert await gateway.submit(command=["a"], headers=key) == job
    status, problem = await gateway.call("POST", "/v1/jobs", JOB | {"command": ["b"]}, **key)
    assert (status, problem["code"]) == (422, "key_reused")
    assert len((await gateway.get("/v1/jobs"))["jobs"]) == 1


async def test_jobs_are_listed_in_pages_and_by_filter(gateway):
    ids = [await gateway.submit() for _ in range(5)]
    await gateway.call("DELETE", f"/v1/jobs/{ids[1]}")
    first = await gateway.get("/v1/jobs?limit=3&cursor=")
    second = await gateway.get(f"/v1/jobs?limit=3&cursor={first['next']}")
    assert sorted(job["id"] for job in first["jobs"] + second["jobs"]) == sorted(ids)
    assert second["next"] is None
    cancelled = await gateway.get("/v1/jobs?state=cancelled&tenant=default")
    assert [job["id"] for job in cancelled["jobs"]] == [ids[1]]


async def test_a_plan_and_the_views_change_nothing(gateway, edge):
    head = await gateway.get("/v1/audit/head")
    status, plan = await gateway.call("POST", "/v1/plans", JOB | {"gpus": 16})
    assert (status, plan["fits"], len(plan["workers"])) == (200, True, 2)
    assert (await gateway.get("/v1/region"))["clusters"][0]["pools"][0]["free_gpus"] == 16
    assert [tenant["path"] for tenant in (await gateway.get("/v1/tenants"))["tenants"]] == ["default"]
    assert await gateway.get("/v1/audit/head") == head


async def test_usage_counts_a_run_that_is_still_going(gateway, edge):
    job = await gateway.submit()
    (part,) = (await edge.assigned()).parts
    await edge.observe(PartHeld("a", part.attempt))

    async def has_run():
        return (await gateway.get(f"/v1/jobs/{job}"))["runs"]

    await eventually(has_run)
    table = await gateway.get("/v1/audit/usage?by=user,job")
    end_s = table["counted_to_s"]
    hours = pytest.approx(8 * (end_s - (await has_run())[0]["start_s"]) / 3600, abs=1e-5)
    assert table["usage"] == [{"user": "admin", "job": job, "name": "j", "gpu_hours": hours}]
    (bill,) = (await gateway.get(f"/v1/audit/usage?to_s={end_s}"))["usage"]
    assert (bill["tenant"], bill["gpu_hours"]) == ("default", hours)


async def test_a_workers_log_is_fetched_from_its_edge(gateway, edge):
    async def serve(message):
        offset = msgspec.json.decode(message.data, type=LogRequest).offset
        reply = LogReply(b"\xffhello"[offset:]) if offset < 99 else LogReply(error="it is gone")
        await message.respond(msgspec.json.encode(reply))

    path = f"/v1/jobs/{await gateway.submit(command=['train'])}/logs"
    await edge.observe(PartHeld("a", (await edge.assigned()).parts[0].attempt))
    await edge.assigned()
    assert (await gateway.call("GET", path))[0] == 503
    await edge.client.subscribe(SUBJECTS.worker_logs("a"), cb=serve)
    # The first PING overtakes what is buffered, so only the second shows that the server has it.
    await edge.client.flush()
    await edge.client.flush()
    assert await gateway.get(f"{path}?worker=0&attempt=&offset=0") == b"\xffhello"
    assert await gateway.get(f"{path}?offset=6") == b""
    assert (await gateway.call("GET", f"{path}?offset=99"))[0] == 404


async def test_events_come_as_they_happen_and_resume_without_private_values(gateway):
    async with gateway.http.get("/v1/events") as response:
        assert response.content_type == "text/event-stream"
        first = await gateway.submit(env={"TOKEN": "hush"})
        sequence, message = await next_message(response)
    assert message["events"][0]["job"] == first
    assert "hush" not in json.dumps(message)
    second = await gateway.submit()
    async with gateway.http.get("/v1/events?since=0", headers={"Last-Event-ID": str(sequence)}) as response:
        resumed, message = await next_message(response)
    assert (resumed, message["events"][0]["job"]) == (sequence + 1, second)


async def test_events_leave_out_what_was_set_aside(gateway, edge):
    await edge.publish(b"junk")
    await edge.report()
    async with gateway.http.get("/v1/events?since=1") as response:
        assert [(await next_message(response))[0] for _ in range(2)] == [2, 4]


async def test_an_open_event_stream_does_not_hold_up_shutdown(gateway):
    async with gateway.http.get("/v1/events") as response:
        gateway.task.cancel()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
        await asyncio.wait([gateway.task])


async def test_an_export_verifies_and_replays_whole_redacted_or_in_part(gateway, edge):
    job = await gateway.submit(command=["hush"])
    await edge.assigned()
    head = await gateway.get("/v1/audit/head")
    whole, redacted, part = [await gateway.export(query) for query in ("", "?redact=true", "?since=2")]
    assert (b"hush" in b"".join(whole), b"hush" in b"".join(redacted)) == (True, False)
    assert len(part) == len(whole) - 2
    for lines in (whole, redacted, part):
        assert msgspec.to_builtins(verify(lines)) == head
    replayed = json.loads(msgspec.json.encode(state_at(redacted).jobs))
    assert replayed == [await gateway.get(f"/v1/jobs/{job}")]
    assert await gateway.export(f"?since={head['sequence']}") == []


async def test_probes_metrics_and_the_index_need_no_token(gateway, edge):
    await gateway.submit()
    await edge.assigned()
    for path in ("/healthz", "/readyz", "/", "/openapi.json"):
        assert (await gateway.call("GET", path, Authorization=""))[0] == 200
    assert (await gateway.call("HEAD", "/readyz"))[0] == 200
    metrics = (await gateway.call("GET", "/metrics", Authorization=""))[1].decode().splitlines()
    assert {
        'spanloom_jobs{state="starting"} 1.0',
        'spanloom_free_gpus{cluster="a",model="H100"} 8.0',
        'spanloom_search_seconds_count{outcome="found"} 1.0',
        "spanloom_log_sequence 4.0",
    } <= set(metrics)


async def test_the_description_is_whole_and_true_about_the_token(gateway):
    document = await gateway.get("/openapi.json")
    text = json.dumps(document)
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', text)) == set(document["components"]["schemas"])
    assert "\\\\Z" not in text
    assert set(document["paths"]["/v1/jobs/{id}"]) == {"get", "patch", "delete"}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            status, _ = await gateway.call(method, path.replace("{id}", "j"), Authorization="")
            assert (status == 401) == ("security" in operation)
