"""A round that a fork finishes, in a live gateway."""

import asyncio

from spanloom_gateway.core import effort
from spanloom_gateway.runtime.process.forks import Fork
from spanloom_schemas.log.observations import HealthChanged
from tests.support.running_gateway import RunningGateway, ScriptedEdge, eventually


async def test_reads_go_on_and_nothing_is_applied_until_the_fork_has_decided(nats_server, monkeypatch):
    is_waiting, may_finish, result = asyncio.Event(), asyncio.Event(), Fork.result

    async def slowly(fork, timeout_s):
        is_waiting.set()
        await may_finish.wait()
        return await result(fork, timeout_s)

    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await gateway.reach(await edge.report())
        monkeypatch.setattr(effort, "MAX_INLINE_STEPS", 0)
        monkeypatch.setattr(Fork, "result", slowly)
        job = await gateway.submit()
        await is_waiting.wait()
        read = (await gateway.get("/v1/audit/head"))["sequence"]
        observed = await edge.observe(HealthChanged("a", "elsewhere", "down"))
        assert (await gateway.get(f"/v1/jobs/{job}"))["state"] == "queued"
        assert (await gateway.get("/v1/audit/head"))["sequence"] == read < observed
        may_finish.set()
        assert (await edge.assigned()).parts[0].attempt.job == job
        assert await eventually(lambda: gateway.events("gang.placed"))
