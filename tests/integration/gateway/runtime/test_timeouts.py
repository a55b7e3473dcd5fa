"""Time in which the leader could neither hear nor tell is not held against a gang that is starting."""

import asyncio
import signal

import pytest

from spanloom_schemas.log.observations import PartHeld, PartStarted
from tests.support.log_builder import batch
from tests.support.running_gateway import RunningGateway, ScriptedEdge, eventually

START_TIMEOUT_S = 4


@pytest.mark.parametrize("is_frozen", [False, True], ids=["nats is down", "nats does not answer"])
async def test_an_outage_longer_than_its_start_timeout_stops_no_job(nats_server, is_frozen):
    async with RunningGateway(nats_server.url) as gateway:
        async with ScriptedEdge(nats_server.url) as edge:
            await edge.beat(reported=await edge.report())
            job = await gateway.submit(start_timeout_s=START_TIMEOUT_S)
            (part,) = (await edge.assigned()).parts
            await edge.observe(PartHeld("a", part.attempt))
            await edge.assigned()
        nats_server._process.send_signal(signal.SIGSTOP) if is_frozen else nats_server.kill()
        await asyncio.sleep(START_TIMEOUT_S + 0.5)
        nats_server._process.send_signal(signal.SIGCONT) if is_frozen else nats_server.start()

        async def has_decided():
            status, export = await gateway.call("GET", "/v1/audit/export")
            return status == 200 and (b"writer.resumed" in export or b"gang.stopped" in export)

        await eventually(has_decided)
        assert await gateway.events("gang.stopped") == []
        async with ScriptedEdge(nats_server.url) as edge:
            stored = await edge.publish(batch(PartStarted("a", part.attempt), session="later"))
        await gateway.reach(stored)
        assert (await gateway.get(f"/v1/jobs/{job}"))["state"] == "running"
