"""The gateway's dealings with an edge, and its own life."""

import asyncio
import contextlib
import hashlib
import logging
import time

import pytest

from spanloom_gateway.api.auth.authentication import AccessConfig
from spanloom_gateway.api.server import GatewaySettings, run_gateway
from spanloom_gateway.core.commands import Schedule, Submit
from spanloom_gateway.core.decide import record
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_schemas.log.decisions import GangPlaced
from spanloom_schemas.log.gang import AttemptId, Devices, PlacedPart, Placement
from spanloom_schemas.log.observations import PartEnded, PartHeld, PartStarted
from spanloom_schemas.spec.job import MAX_WORKERS
from spanloom_schemas.wire.assignments import Step
from tests.support.connected import connected
from tests.support.log_builder import SUBJECTS
from tests.support.running_gateway import PATIENCE_S, RunningGateway, ScriptedEdge, eventually

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
TRACED = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"}


def is_whole(assignments):
    return assignments.since is None


async def test_an_edge_is_told_to_hold_and_then_to_run_in_deltas_that_join_up(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await edge.report()
        job = await gateway.submit(command=["train"], headers=TRACED)
        hold = await edge.assigned()
        (part,) = hold.parts
        assert (part.attempt.job, part.step, part.gang.program.command) == (job, Step.HOLD, ("train",))
        assert TRACE_ID in part.trace["traceparent"]
        await edge.observe(PartHeld("a", part.attempt))
        run = await edge.assigned()
        assert (run.since, run.parts[0].step) == (hold.version, Step.RUN)
        await gateway.reach(await edge.observe(PartStarted("a", part.attempt)))
        assert (await gateway.get(f"/v1/jobs/{job}"))["state"] == "running"


async def test_only_a_new_or_stale_edge_is_sent_the_whole_state(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await edge.report()
        await gateway.submit()
        version = (await edge.assigned()).version
        for heartbeat in (
            {"version": version},
            {"version": version - 1},
            {"version": version, "session": "t"},
        ):
            await edge.beat(**heartbeat)
            whole = await edge.assigned()
            assert (whole.since, whole.version, len(whole.parts)) == (None, version, 1)
        await edge.beat(version, session="t")
        await gateway.submit()
        assert (await edge.assigned()).since == version


async def test_a_restarted_gateway_sends_the_whole_state_with_private_values(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await edge.report()
        await gateway.submit(command=["train"], env={"TOKEN": "hush"})
        await edge.assigned()
    async with ScriptedEdge(nats_server.url) as edge, RunningGateway(nats_server.url):
        assert (await edge.assigned(is_whole)).parts[0].gang.program.env == {"TOKEN": "hush"}


async def test_a_restart_never_looks_like_a_rewound_log_to_an_idle_edge(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await edge.report()
        job = await gateway.submit()
        (part,) = (await edge.assigned()).parts
        await gateway.call("DELETE", f"/v1/jobs/{job}")
        await edge.assigned()
        await edge.observe(PartEnded("a", part.attempt, "stopped"))
        version = (await edge.assigned(lambda assignments: assignments.gone)).version
    async with ScriptedEdge(nats_server.url) as edge, RunningGateway(nats_server.url):
        assert (await edge.assigned(is_whole)).version >= version


async def test_a_deadline_wakes_an_idle_gateway(nats_server):
    async with (
        RunningGateway(nats_server.url, hold_timeout_s=0.2) as gateway,
        ScriptedEdge(nats_server.url) as edge,
    ):
        await edge.report()
        await gateway.submit()
        assert await eventually(lambda: gateway.events("gang.aborted"))


async def test_readiness_waits_for_each_edge_and_for_its_hardware(nats_server):
    async with (
        RunningGateway(nats_server.url, wait_for_edges=True) as gateway,
        ScriptedEdge(nats_server.url) as edge,
    ):
        await edge.beat(reported=2)
        await edge.assigned(is_whole)
        status, problem = await gateway.call("GET", "/readyz")
        assert (status, problem["detail"]) == (503, "waiting for the edge of a")
        assert await edge.report() == 2
        await gateway.until_status("/readyz", 200)


async def test_a_cluster_falls_silent_and_is_heard_again(nats_server):
    async with (
        RunningGateway(nats_server.url, wait_for_edges=True, silent_after_s=0.5) as gateway,
        ScriptedEdge(nats_server.url) as edge,
    ):
        await edge.beat(reported=await edge.report())
        await eventually(lambda: gateway.events("cluster.silent"))
        await gateway.until_status("/readyz", 503)
        async with edge.beating():
            await eventually(lambda: gateway.events("cluster.heard"))


async def test_a_request_waits_for_an_edge_that_is_about_to_subscribe(nats_server):
    async def answer(message):
        await message.respond(b"hello")

    async with connected(nats_server.url) as connection, ScriptedEdge(nats_server.url) as edge:
        subject = SUBJECTS.worker_logs("a")
        request = asyncio.create_task(connection.request(subject, b"", PATIENCE_S))
        await asyncio.sleep(0)
        assert await connection.round_trip(), "by now the first try has found no responders"
        await edge.client.subscribe(subject, cb=answer)
        assert (await request).data == b"hello"


async def test_an_outage_of_nats_gives_503_and_is_not_held_against_a_cluster(nats_server):
    async with RunningGateway(nats_server.url, silent_after_s=2) as gateway:
        async with ScriptedEdge(nats_server.url) as edge, edge.beating():
            job = await gateway.submit()
        nats_server.kill()
        await gateway.until_status("/readyz", 503)
        for method, path in (("DELETE", f"/v1/jobs/{job}"), ("GET", "/v1/audit/export")):
            assert (await gateway.call(method, path))[0] == 503
        assert (await gateway.get(f"/v1/jobs/{job}"))["state"] == "queued"
        await asyncio.sleep(2)
        await asyncio.to_thread(nats_server.start)
        await gateway.until_status("/readyz", 200)
        await gateway.submit("after")
        await eventually(lambda: gateway.events("cluster.silent"))
        kinds = [event["type"] for body in await gateway.records() for event in body["events"]]
        assert kinds[-3:] == ["job.submitted.v1", "job.submitted.v1", "cluster.silent.v1"]


async def test_a_pause_of_the_gateway_is_not_held_against_a_cluster(nats_server):
    async with ScriptedEdge(nats_server.url) as edge, contextlib.AsyncExitStack() as stack:
        async with edge.beating():
            gateway = await stack.enter_async_context(RunningGateway(nats_server.url, silent_after_s=1))
            await edge.assigned(is_whole)
        time.sleep(2.2)  # noqa: ASYNC251 - the pause
        await asyncio.sleep(0.1)
        async with edge.beating():
            await gateway.submit()
            assert await gateway.events("cluster.silent") == []


async def test_a_fault_in_one_command_or_round_spares_the_rest(nats_server, monkeypatch):
    def faulty(state, command, *arguments):
        if isinstance(command, Schedule) or (isinstance(command, Submit) and command.spec.name == "bad"):
            raise ZeroDivisionError
        return decide(state, command, *arguments)

    decide = record.decide
    monkeypatch.setattr(record, "decide", faulty)
    async with RunningGateway(nats_server.url) as gateway:
        bodies = [{"name": name, "gpus": 8} for name in ("a", "b", "bad", "c")]
        answers = await asyncio.gather(*(gateway.call("POST", "/v1/jobs", body) for body in bodies))
        assert [status for status, _ in answers] == [201, 201, 500, 201]


async def test_the_largest_gang_is_recorded_and_reaches_its_edge(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await gateway.reach(await edge.report(nodes=MAX_WORKERS // 8))
        await gateway.submit(gpus=MAX_WORKERS, gpus_per_worker=1)
        assert len((await edge.assigned()).parts[0].gang.placed.workers) == MAX_WORKERS


async def test_a_gang_that_no_record_could_hold_fails_its_job(nats_server, monkeypatch):
    nodes = [hashlib.sha512(b"%d" % index).hexdigest() for index in range(20_000)]
    placement = Placement("H100", [Devices()], [PlacedPart("a", list(range(20_000)), nodes, [0] * 20_000)])
    offered = set()

    def oversized(state, command, now_s, *arguments):
        if isinstance(command, Schedule) and (jobs := state.jobs.keys() - offered):
            offered.update(jobs)
            return [GangPlaced(now_s, AttemptId(job, 1, 1), placement) for job in jobs]
        return decide(state, command, now_s, *arguments)

    decide = record.decide
    monkeypatch.setattr(record, "decide", oversized)
    async with RunningGateway(nats_server.url) as gateway:
        job = await gateway.submit()
        (failure,) = await eventually(lambda: gateway.events("job.failed"))
        assert (failure["job"], failure["reason"]["code"]) == (job, "too_large")


async def test_a_gateway_whose_port_is_taken_deposes_nobody(nats_server):
    async with RunningGateway(nats_server.url) as gateway:
        with pytest.raises(GatewayError, match=f"cannot listen on 127.0.0.1:{gateway.port}"):
            await run_gateway(GatewaySettings(**gateway.settings))
        await gateway.submit()


async def test_an_empty_token_is_refused(nats_server):
    with pytest.raises(GatewayError, match="token"):
        await run_gateway(
            GatewaySettings(**RunningGateway(nats_server.url).settings | {"access": AccessConfig("")})
        )


async def test_a_calm_life_logs_no_warning(nats_server, caplog):
    async with RunningGateway(nats_server.url) as gateway:
        await gateway.submit()
        await gateway.export()
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
