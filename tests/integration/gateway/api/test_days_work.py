"""Resubmitting, listing by owner, reading the queue and renewing tokens, as members do them."""

import time

import pytest

from spanloom_gateway.core import effort
from tests.support.callers import issue, shared_gateway
from tests.support.running_gateway import ScriptedEdge


async def test_only_its_submitter_resubmits_a_private_job_and_a_repeat_makes_no_second(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        mia, leo = await issue(gateway, "mia", "research/llm"), await issue(gateway, "leo", "research")
        zoe = await issue(gateway, "zoe", "zebra")
        job = await gateway.submit("llama", mia, command=["train"], env={"KEY": "private"})
        path, keyed = f"/v1/jobs/{job}/resubmissions", mia | {"Idempotency-Key": "once"}
        assert (await gateway.call("POST", path, **mia))[0] == 409
        await gateway.call("DELETE", f"/v1/jobs/{job}")
        assert [(await gateway.call("POST", path, **who))[0] for who in (leo, zoe)] == [403, 404]
        (status, new), (_, again) = [
            await gateway.call("POST", path, {"time_limit_s": 60}, **keyed) for _ in range(2)
        ]
        assert (status, new["name"], new["time_limit_s"], again["id"]) == (201, "llama", 60, new["id"])
        await gateway.submit("other", leo, tenant="research/llm")
        for route in ("jobs", "roster"):
            _, page = await gateway.call("GET", f"/v1/{route}?submitted_by=mia", **leo)
            assert [row["id"] for row in page["jobs"]] == [job, new["id"]]


async def test_a_member_renews_its_token_only_if_the_admin_allowed_it(nats_server):
    async with shared_gateway(nats_server.url) as gateway:
        plain = await issue(gateway, "mia", "zebra", lasts_s=600)
        renewable = await issue(gateway, "ci", "zebra", lasts_s=600, renewable_for_s=6000)
        first, second = (await gateway.get("/v1/tokens"))["tokens"]
        assert (await gateway.call("POST", "/v1/identity/renewals", **plain))[0] == 409
        _, renewed = await gateway.call("POST", "/v1/identity/renewals", **renewable)
        assert second["expires_s"] < renewed["expires_s"] <= time.time() + 600
        path = f"/v1/tokens/{first['id']}"
        assert (await gateway.call("PATCH", path, {"lasts_s": 9000}, **plain))[0] == 403
        assert (await gateway.call("PATCH", path, {"lasts_s": 9000}))[1]["expires_s"] > time.time() + 8000


@pytest.mark.parametrize("inline_steps", [effort.MAX_INLINE_STEPS, -1])
async def test_a_member_gets_its_estimate_and_nothing_of_the_job_ahead(
    nats_server, monkeypatch, inline_steps
):
    async with shared_gateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        mia = await issue(gateway, "mia", "research/llm")
        await edge.beat(reported=await edge.report())
        await gateway.submit("stripes", gpus=16, tenant="zebra", time_limit_s=5000, **{"class": "critical"})
        await edge.assigned(lambda given: given.parts)
        await gateway.submit("ahead", gpus=16, tenant="zebra", time_limit_s=3000, **{"class": "critical"})
        job = await gateway.submit("llama", mia, gpus=16)
        monkeypatch.setattr(effort, "MAX_INLINE_STEPS", inline_steps)
        _, view = await gateway.call("GET", "/v1/queue", **mia)
        ((row,), waiting) = view["jobs"], view["waiting"]
        assert (row["id"], waiting) == (job, 1)
        assert row["estimated_start_s"] == pytest.approx(time.time() + 8000, abs=600)
