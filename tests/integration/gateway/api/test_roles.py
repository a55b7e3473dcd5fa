"""Who may use each route, and what a member is shown of other tenants."""

import asyncio
import json
import re

import aiohttp
import pytest
from msgspec.structs import replace

from spanloom_gateway.api import server
from spanloom_gateway.api.auth import authentication
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_schemas.log.observations import HealthChanged, PartEnded, PartHeld, PartStarted
from spanloom_schemas.spec.region import KeyRange
from spanloom_schemas.wire.fabric_driver import DriverAddress
from tests.support.callers import bearer, issue, shared_gateway
from tests.support.running_gateway import TOKEN, RunningGateway, ScriptedEdge, eventually
from tests.support.switches import Controller
from tests.support.up import REPOSITORY

# Stated apart from the routes, so that opening one takes two edits. All others are for admins only.
EVERYBODY = {
    "GET /v1/identity",
    "POST /v1/identity/renewals",
    "GET /v1/jobs",
    "GET /v1/jobs/{id}",
    "GET /v1/jobs/{id}/why",
    "GET /v1/region",
    "GET /v1/tenants",
    "GET /v1/alarms",
    "GET /v1/calendar",
    "GET /v1/clusters/{cluster}/drain",
    "GET /v1/clusters/{cluster}/map",
    "GET /v1/events",
    "GET /v1/gpu-time",
    "GET /v1/gpu-time/history",
    "GET /v1/health",
    "GET /v1/holdings",
    "GET /v1/jobs/{id}/detail",
    "GET /v1/jobs/{id}/endpoints",
    "GET /v1/jobs/{id}/story",
    "GET /v1/jobs/{id}/timeline",
    "GET /v1/position",
    "GET /v1/queue",
    "GET /v1/roster",
    "GET /v1/slices",
    "GET /v1/slices/{id}",
}
MEMBERS = {
    "POST /v1/jobs",
    "POST /v1/plans",
    "POST /v1/jobs/{id}/prices",
    "POST /v1/jobs/{id}/resubmissions",
    "PATCH /v1/jobs/{id}",
    "DELETE /v1/jobs/{id}",
    "GET /v1/jobs/{id}/logs",
    "GET /v1/jobs/{id}/output",
    "POST /v1/slices",
    "PATCH /v1/slices/{id}",
    "DELETE /v1/slices/{id}",
}
OWNERS = {  # of members' routes
    "POST /v1/jobs/{id}/sessions",
    "PUT /v1/jobs/{id}/sessions/{session}/input",
    "GET /v1/jobs/{id}/sessions/{session}/output",
    "DELETE /v1/jobs/{id}/sessions/{session}",
}
AUDITORS = {
    "GET /v1/audit/export",
    "GET /v1/audit/head",
    "GET /v1/audit/usage",
    "GET /v1/metrics",
    "GET /v1/tokens",
}
PUBLIC = {"GET /", "GET /healthz", "GET /readyz", "GET /metrics", "GET /openapi.json", "GET /console/{name}"}
BODIES = {
    "PUT /v1/jobs/{id}/sessions/{session}/input": {},
    "POST /v1/jobs": {"name": "more", "gpus": 8},
    "POST /v1/plans": {"name": "more", "gpus": 16, "priority": 9},
    "PATCH /v1/jobs/{id}": {"priority": 1},
    "POST /v1/jobs/{id}/prices": {"cancel": True},
    "POST /v1/slices": {"name": "more", "gpus": 4},
    "PATCH /v1/slices/{id}": {"gpus": 2},
}


async def routes_of(gateway):
    """The description is made from the route table. Cancelling comes last, so that the others find a job."""
    paths = (await gateway.get("/openapi.json"))["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    return sorted(routes, key=lambda route: route.startswith("DELETE"))


async def attempt(gateway, route, headers, job):
    method, path = route.split()
    path = re.sub(r"\{\w+\}", "a", path.replace("{id}", job).replace("{name}", "main.js"))
    async with gateway.http.request(method, path, json=BODIES.get(route), headers=headers) as response:
        is_endless = response.content_type == "text/event-stream"
        return response.status, "" if is_endless else await response.text()


async def events_so_far(gateway, headers, own):
    """Changes a job, so as to know the end when it comes."""
    await gateway.call("PATCH", f"/v1/jobs/{own}", {"priority": 0})
    last, lines = (await gateway.get("/v1/audit/head"))["sequence"], []
    changed = [body for body in await gateway.records() if '"job.changed.v1"' in json.dumps(body)][-1]
    async with gateway.http.get("/v1/events?since=0", headers=headers) as stream:
        async for line in stream.content:
            if line.startswith(b"data: "):
                lines.append(json.loads(line[6:]))
                if any(event in changed["events"] for event in lines[-1]["events"]):
                    assert lines[-1]["sequence"] <= last
                    return [event for line in lines for event in line["events"]]
    raise AssertionError("the stream ended")


async def all_told(gateway, headers, job):
    reads = [route for route in await routes_of(gateway) if route.startswith("GET") and "logs" not in route]
    answers = [(await attempt(gateway, route, headers, job))[1] for route in reads]
    return " ".join([*answers, json.dumps(await events_so_far(gateway, headers, job))])


async def start(gateway, edge, job):
    assigned = await edge.assigned(lambda given: any(part.attempt.job == job for part in given.parts))
    (attempt_id,) = (part.attempt for part in assigned.parts if part.attempt.job == job)
    await edge.observe(PartHeld("a", attempt_id))
    await until(gateway, job, lambda record: record["runs"])
    await edge.observe(PartStarted("a", attempt_id))
    await until(gateway, job, lambda record: record["state"] == "running")
    return attempt_id


async def until(gateway, job, holds):
    async def check():
        return holds(await gateway.get(f"/v1/jobs/{job}"))

    await eventually(check)


async def test_every_route_admits_its_roles_and_no_others(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        routes = await routes_of(gateway)
        assert set(routes) >= EVERYBODY | MEMBERS | OWNERS | AUDITORS | PUBLIC
        for headers, allowed, refusal in [
            ({"Authorization": ""}, PUBLIC, 401),
            (bearer("spanloom_0_0"), PUBLIC, 401),
            (await issue(gateway, "mia", "research/llm"), PUBLIC | EVERYBODY | MEMBERS, 403),
            (await issue(gateway, "audrey", "auditor"), PUBLIC | EVERYBODY | AUDITORS, 403),
            (await issue(gateway, "ada", "admin"), set(routes) - OWNERS, 403),
            (bearer(TOKEN), set(routes), None),
        ]:
            job = await gateway.submit(tenant="research/llm")
            statuses = {route: (await attempt(gateway, route, headers, job))[0] for route in routes}
            refused = {route: status for route, status in statuses.items() if status in (401, 403)}
            assert refused == dict.fromkeys(set(routes) - allowed, refusal)
            assert 500 not in statuses.values()


async def test_the_routes_in_the_manual_exist_and_have_their_roles(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        routes = await routes_of(gateway)
    manual = (REPOSITORY / "docs/api.md").read_text()
    rows = re.findall(r"(?m)^\| (`[A-Z]+ /[^|]*) \| (\w+) \|", manual)
    listed = {route: role for cell, role in rows for route in re.findall("`(.*?)`", cell)}
    roles = {"none": PUBLIC, "any": EVERYBODY, "member": MEMBERS | OWNERS, "auditor": AUDITORS}
    opened = {route: role for role, its in roles.items() for route in its}
    assert listed
    assert listed.items() <= (dict.fromkeys(routes, "admin") | opened).items()


@pytest.mark.parametrize("kind", ["job", "slice", "service"])
async def test_no_route_names_another_tenant_or_its_jobs_on_either_side_of_an_eviction(nats_server, kind):
    async with shared_gateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        mia, zoe = await issue(gateway, "mia", "research/llm"), await issue(gateway, "zoe", "zebra")

        async def assert_hidden(headers, own, *words):
            everything, shown = (
                await all_told(gateway, bearer(TOKEN), own),
                await all_told(gateway, headers, own),
            )
            assert [word for word in words if word in everything] == list(words)
            assert [word for word in words if re.search(rf"\b{word}", shown)] == []

        await edge.beat(reported=await edge.report())
        low = await gateway.submit("llama", mia, gpus=16, checkpoint_grace_s=0, env={"A": "mias-value"})
        first = await start(gateway, edge, low)

        urgent = {"name": "stripes", "gpus": 16, "class": "critical", "tenant": "zebra"}
        _, plan = await gateway.call("POST", "/v1/plans", urgent)
        assert (plan["victims"], "llama" in json.dumps(plan)) == ([low], True)
        _, plan = await gateway.call("POST", "/v1/plans", urgent, **zoe)
        assert (plan["fits"], plan["victims"], "llama" in json.dumps(plan)) == (True, ["hidden"], False)

        high = await gateway.submit(headers=zoe, kind=kind, **urgent)
        await until(gateway, high, lambda record: (record["reason"] or {}).get("code") == "awaiting_vacancy")
        await assert_hidden(zoe, high, low, "llama", "research", "mia")
        await assert_hidden(mia, low, high, "stripes", "zebra", "zoe", "vision", "research-two")

        await edge.observe(PartEnded("a", first, "stopped"))
        await start(gateway, edge, f"{high}-0" if kind == "service" else high)
        await gateway.call("PATCH", "/v1/clusters/a/drain", {"drained": True})
        await assert_hidden(mia, low, high, "stripes", "zebra", "zoe")
        (run,) = (await gateway.call("GET", f"/v1/jobs/{low}", **mia))[1]["runs"]
        assert (run["ended_by"], run["preempted_by"]) == ("preempted", "hidden")
        assert run["reason"]["message"].endswith("to make room for another job")
        for route in ("PATCH /v1/jobs/{id}", "DELETE /v1/jobs/{id}"):
            status, text = await attempt(gateway, route, mia, low)
            assert (status, "stripes" in text, high in text) == (200, False, False)


async def test_a_route_that_is_not_marked_as_filtered_is_closed_to_members(nats_server, monkeypatch):
    monkeypatch.setattr(server, "ROUTES", [replace(route, filtered=False) for route in server.ROUTES])
    async with shared_gateway(nats_server.url) as gateway:
        callers = [await issue(gateway, "mia", "zebra"), await issue(gateway, "audrey", "auditor")]
        assert [(await gateway.call("GET", "/v1/jobs", **headers))[0] for headers in callers] == [403, 200]


async def test_a_member_neither_sees_nor_uses_another_tenants_slice(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        mia, zoe = await issue(gateway, "mia", "research/llm"), await issue(gateway, "zoe", "zebra")
        own, theirs = [
            await gateway.submit(name, who, kind="slice") for name, who in (("pen", mia), ("den", zoe))
        ]
        _, listed = await gateway.call("GET", "/v1/slices", **mia)
        assert [each["id"] for each in listed["slices"]] == [own]
        for method in ("GET", "PATCH", "DELETE"):
            assert (await attempt(gateway, f"{method} /v1/slices/{{id}}", mia, theirs))[0] == 404
        for name in ("den", theirs):
            asked = [{"name": "j", "gpus": 1, "slice": each} for each in (name, "nowhere")]
            answers = [str(await gateway.call("POST", "/v1/jobs", job, **mia)) for job in asked]
            assert "zebra" not in answers[0]
            assert answers[0][:5] == answers[1][:5] == "(422,"


async def test_no_route_gives_a_member_the_fabric_drivers_words(nats_server):
    async with Controller() as controller:
        controller.mood = "broken"
        started = RunningGateway(nats_server.url)
        started.settings["config"] = replace(started.settings["config"], partition_keys=KeyRange(256, 511))
        started.settings["fabric_driver"] = DriverAddress(controller.url, controller.TOKEN)
        async with started as gateway, ScriptedEdge(nats_server.url) as edge:
            mia = await issue(gateway, "mia", "default")
            await edge.report()
            own = await gateway.submit(headers=mia, kind="slice")
            await eventually(lambda: gateway.events("job.backed_off"))
            assert "mirror 7" in await all_told(gateway, bearer(TOKEN), own)
            shown = await all_told(gateway, mia, own)
            assert ("the fabric driver failed" in shown, "mirror 7" in shown) == (True, False)


async def test_a_member_follows_its_own_jobs_and_the_hardware(nats_server):
    async with shared_gateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        mia = await issue(gateway, "mia", "research/llm")
        await edge.beat(reported=await edge.report(nodes=1))
        own = await gateway.submit("llama", mia, gpus=4, preemptible=True)
        await start(gateway, edge, own)
        await start(gateway, edge, await gateway.submit("stripes", tenant="zebra", gpus=4))
        await gateway.reach(await edge.observe(HealthChanged("a", "a0", "throttled")))

        told = [event["type"].removesuffix(".v1") for event in await events_so_far(gateway, mia, own)]
        started = ["job.submitted", "gang.placed", "part.held", "gang.committed", "part.started"]
        assert told == [*started, "health.changed", "job.changed"]
        for headers, jobs in ((mia, ["llama"]), (bearer(TOKEN), ["llama", "stripes"])):
            (device,) = (await gateway.call("GET", "/v1/health", **headers))[1]["devices"]
            assert (device["node"], device["jobs"]) == ("a0", jobs)


async def test_requests_with_no_valid_token_share_their_round_trips(nats_server, monkeypatch):
    async with shared_gateway(nats_server.url) as gateway:
        asked = []

        async def catch_up(_):
            asked.append(None)

        monkeypatch.setattr(Gateway, "catch_up", catch_up)
        assert (await gateway.call("GET", "/v1/jobs", **bearer("wrong")))[0] == 401
        assert asked == []
        monkeypatch.setattr(authentication, "_CATCH_UP_DELAY_S", 1)
        strangers = [gateway.call("GET", "/v1/jobs", **bearer(f"spanloom_{n}_0")) for n in range(20)]
        assert {status for status, _ in await asyncio.gather(*strangers)} == {401}
        assert 1 <= len(asked) < 20


async def test_another_tenants_job_looks_like_a_missing_one_on_every_route(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        mia, job = await issue(gateway, "mia", "research"), await gateway.submit(tenant="research-two")
        for route in [route for route in await routes_of(gateway) if "{id}" in route]:
            status, text = await attempt(gateway, route, mia, job)
            assert (status, text.replace(job, "none")) == await attempt(gateway, route, mia, "none")
            assert status in (403, 404)
        assert (await gateway.get(f"/v1/jobs/{job}"))["state"] == "queued"


async def test_a_member_submits_only_inside_its_subtree_and_is_hinted_only_its_own_names(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        mia = await issue(gateway, "mia", "research")
        for tenant, status, says in [
            ("zebra", 403, "you are a member of research"),
            ("zebr", 403, "you are a member of research"),
            ("research-two", 403, "you are a member of research"),
            ("research/-two-", 422, "unknown tenant"),
            (None, 422, "such as research/llm, research/vision"),
        ]:
            job = {"name": "j", "gpus": 8, "tenant": tenant}
            answers = [await gateway.call("POST", path, job, **mia) for path in ("/v1/jobs", "/v1/plans")]
            if tenant:
                answers.append(await gateway.call("GET", f"/v1/jobs?tenant={tenant}", **mia))
            assert {(given, says in problem["detail"]) for given, problem in answers} == {(status, True)}
            assert tenant == "research-two" or "research-two" not in str(answers)
        assert await gateway.events("job.submitted") == []


async def test_an_auditor_who_is_also_a_member_changes_only_its_own_jobs(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        both = await issue(gateway, "bo", "auditor", "zebra")
        own, other = await gateway.submit(headers=both), await gateway.submit(tenant="research/llm")
        assert (await gateway.call("GET", f"/v1/jobs/{other}", **both))[0] == 200
        assert (await gateway.call("GET", f"/v1/jobs/{other}/logs", **both))[0] == 403
        assert (await gateway.call("DELETE", f"/v1/jobs/{other}", **both))[0] == 403
        assert (await gateway.call("DELETE", f"/v1/jobs/{own}", **both))[0] == 200


async def test_a_member_of_two_subtrees_pages_through_both_in_order(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        mia = await issue(gateway, "mia", "zebra", "research", "research/llm")
        tenants = ["zebra"] * 3 + ["research-two", "research/llm", "zebra"] + ["research/vision"] * 3
        jobs = {await gateway.submit(tenant=tenant): tenant for tenant in tenants}
        listed, cursor = [], ""
        while cursor is not None:
            _, page = await gateway.call("GET", f"/v1/jobs?limit=2&cursor={cursor}", **mia)
            listed, cursor = listed + [job["id"] for job in page["jobs"]], page["next"]
        assert listed == [job for job, tenant in jobs.items() if tenant != "research-two"]


async def test_events_name_the_holder_and_the_log_never_holds_a_token(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        ada, mia = await issue(gateway, "ada", "admin"), await issue(gateway, "mia", "zebra")
        job = await gateway.submit(headers=mia)
        await gateway.call("PATCH", f"/v1/jobs/{job}", {"priority": 2}, **mia)
        await gateway.call("DELETE", f"/v1/jobs/{job}", **ada)
        await gateway.call("DELETE", f"/v1/tokens/{mia['Authorization'].split('_')[1]}", **ada)
        actors = {
            "job.submitted": "mia",
            "job.changed": "mia",
            "job.cancelled": "ada",
            "token.revoked": "ada",
        }
        assert {kind: (await gateway.events(kind))[0]["actor"] for kind in actors} == actors
        stored = b"".join(await gateway.export()).decode() + json.dumps(await gateway.get("/v1/tokens"))
        assert not any(headers["Authorization"][-64:] in stored for headers in (ada, mia))
        for holder, status in [("admin", 422), ("operator", 422), ("oidc:mia", 400)]:
            wanted = {"holder": holder, "grants": [{"role": "auditor"}]}
            assert (await gateway.call("POST", "/v1/tokens", wanted))[0] == status


async def test_a_token_outlives_a_restart_but_not_its_revocation_or_its_term(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        kept, revoked = await issue(gateway, "kim", "auditor"), await issue(gateway, "rex", "auditor")
        expired = await issue(gateway, "eve", "auditor", lasts_s=1e-6)
        async with gateway.http.get("/v1/events", headers=revoked) as stream:
            await gateway.call("DELETE", f"/v1/tokens/{revoked['Authorization'].split('_')[1]}")
            with pytest.raises(aiohttp.ClientPayloadError):
                await asyncio.wait_for(stream.read(), 30)
    async with shared_gateway(nats_server.url) as gateway:
        altered = {"Authorization": kept["Authorization"][:-1] + "x"}
        callers = (kept, revoked, expired, altered)
        statuses = [(await gateway.call("GET", "/v1/identity", **headers))[0] for headers in callers]
        assert statuses == [200, 401, 401, 401]


async def test_a_full_queue_asks_its_tenant_to_wait_and_no_other(nats_server):
    async with shared_gateway(nats_server.url, most_waiting_jobs=1) as gateway:
        await gateway.submit(tenant="zebra")
        async with gateway.http.post("/v1/jobs", json={"name": "j", "gpus": 8, "tenant": "zebra"}) as refusal:
            assert (refusal.status, refusal.headers["Retry-After"]) == (429, "30")
            assert (await refusal.json())["code"] == "too_many_waiting"
        await gateway.submit(tenant="research/llm")
