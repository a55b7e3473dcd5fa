"""Two gateways on one log: passing writes on, taking over, and what a deposed leader may do."""

import asyncio
import contextlib
import json

import msgspec
from click.testing import CliRunner
from nats.errors import TimeoutError as NoReplyError

from spanloom.cli import main
from spanloom_gateway.runtime.log.live import Retention
from spanloom_schemas.log.observations import PartHeld, PartStarted
from spanloom_schemas.wire.assignments import Heartbeat, Step
from tests.support.log_builder import SUBJECTS
from tests.support.running_gateway import (
    PATIENCE_S,
    TOKEN,
    RunningGateway,
    ScriptedEdge,
    Stall,
    eventually,
    leads,
)


def with_file(url, written_s, **policy):
    gateway = RunningGateway(url, **policy)
    gateway.settings["config_written_s"] = written_s
    return gateway


async def configured(gateway):
    events = await gateway.events("region.configured")
    return [event["config"]["policy"]["min_run_s"] for event in events]


async def is_answered(edge, timeout_s=1):
    heartbeat = msgspec.json.encode(Heartbeat("s", None, 0))
    with contextlib.suppress(NoReplyError):
        return (await edge.client.request(SUBJECTS.heartbeats("a"), heartbeat, timeout_s)).data == b""
    return False


async def test_a_second_gateway_follows_and_each_reads_the_others_writes_at_once(nats_server):
    async with RunningGateway(nats_server.url) as first, RunningGateway(nats_server.url) as second:
        for index in range(20):
            for writer, reader in ((first, second), (second, first)):
                job = await writer.submit(f"j{index}", env={"TOKEN": "hush"})
                assert (await reader.get(f"/v1/jobs/{job}"))["submitted_by"] == "admin"
                assert (await reader.call("DELETE", f"/v1/jobs/{job}"))[1]["state"] == "cancelled"
                assert (await writer.get(f"/v1/jobs/{job}"))["state"] == "cancelled"
        assert (await leads(first), await leads(second)) == (True, False)
        assert {body["epoch"] for body in await second.records()} == {1}
        assert sorted(one["leads"] for one in (await second.get("/v1/gateways"))["gateways"]) == [False, True]


async def test_a_follower_answers_as_the_leader_does(nats_server):
    async with RunningGateway(nats_server.url) as first, RunningGateway(nats_server.url) as second:
        job = await first.submit(headers={"Idempotency_Key": "k"})
        assert await second.submit(headers={"Idempotency_Key": "k"}) == job
        for status, request in (
            (404, ("DELETE", "/v1/jobs/nothing")),
            (422, ("POST", "/v1/jobs", {"name": "j", "gpus": 8, "tenant": "nobody"})),
            (409, ("POST", "/v1/clusters/a/lost")),
        ):
            answer = await second.call(*request)
            assert (answer[0], answer) == (status, await first.call(*request))


async def test_a_token_holds_on_a_follower_from_its_issue_until_it_is_revoked(nats_server):
    async with RunningGateway(nats_server.url) as first, RunningGateway(nats_server.url) as second:
        request = {"holder": "ada", "grants": [{"role": "member", "tenant": "default"}]}
        _, issued = await first.call("POST", "/v1/tokens", request)
        ada = {"Authorization": f"Bearer {issued['token']}"}
        job = await second.submit(headers=ada)
        actor = (await first.call("GET", "/v1/identity", **ada))[1]["actor"]
        assert "ada" in actor
        assert (await first.get(f"/v1/jobs/{job}"))["submitted_by"] == actor
        await first.call("DELETE", f"/v1/tokens/{issued['id']}")
        assert (await second.call("GET", f"/v1/jobs/{job}", **ada))[0] == 401


async def test_a_follower_takes_over_and_tells_the_edge_of_what_runs(nats_server):
    async with contextlib.AsyncExitStack() as stack:
        async with RunningGateway(nats_server.url) as first:
            second = await stack.enter_async_context(RunningGateway(nats_server.url))
            edge = await stack.enter_async_context(ScriptedEdge(nats_server.url))
            await edge.report()
            job = await first.submit()
            await edge.assigned()
        whole = await edge.assigned(lambda assignments: assignments.since is None)
        assert [part.attempt.job for part in whole.parts] == [job]
        await second.submit()


async def test_a_deposed_leader_says_nothing_stale_and_follows_and_can_lead_again(nats_server):
    async with (
        Stall(nats_server.port) as stall,
        RunningGateway(stall.url) as first,
        ScriptedEdge(nats_server.url) as edge,
    ):
        await edge.report()
        await first.submit("before")
        await edge.assigned()
        async with RunningGateway(nats_server.url) as second:
            stall.flowing.clear()
            doomed = asyncio.create_task(first.call("POST", "/v1/jobs", {"name": "doomed", "gpus": 1}))
            await eventually(lambda: leads(second))
            await second.submit("during")
            newest = await edge.assigned(lambda assignments: assignments.since and assignments.parts)
            answers = await edge.client.subscribe(edge.client.new_inbox())
            heartbeat = msgspec.json.encode(Heartbeat("new", None, 0))
            await edge.client.publish(SUBJECTS.heartbeats("a"), heartbeat, reply=answers.subject)
            await answers.next_msg(PATIENCE_S)

            stall.flowing.set()
            assert (await doomed)[0] == 503
            last = await first.submit("after", gpus=0)
            told = []
            await edge.assigned(lambda it: told.append(it) or any(p.attempt.job == last for p in it.parts))
            assert min(assignments.version for assignments in told) == newest.version
            assert answers.pending_msgs == 0
            assert not await leads(first)
        await eventually(lambda: leads(first))
        await first.submit("again")
        names = [event["spec"]["name"] for event in await first.events("job.submitted")]
        assert names == ["before", "during", "after", "again"]


async def test_leader_and_follower_forget_the_same_finished_jobs(nats_server):
    first, second = RunningGateway(nats_server.url), RunningGateway(nats_server.url)
    first.settings["retention"] = second.settings["retention"] = Retention(max_finished_jobs=10)
    async with first, second:
        for index in range(40):
            await second.call("DELETE", f"/v1/jobs/{await second.submit(f'j{index}')}")
        kept = await second.get("/v1/jobs")
        assert 10 <= len(kept["jobs"]) <= 12
        assert kept == await first.get("/v1/jobs")
        assert len(await second.events("job.submitted")) == 40


async def test_a_follower_serves_reads_while_nats_is_down(nats_server):
    async with RunningGateway(nats_server.url) as first, RunningGateway(nats_server.url) as second:
        job = await second.submit()
        nats_server.kill()
        await second.until_status("/readyz", 503)
        assert (await second.call("DELETE", f"/v1/jobs/{job}"))[0] == 503
        assert await second.get(f"/v1/jobs/{job}") == await first.get(f"/v1/jobs/{job}")


async def test_an_older_file_undoes_nothing_even_once_its_gateway_leads(nats_server):
    async with contextlib.AsyncExitStack() as stack:
        async with with_file(nats_server.url, 200, min_run_s=2):
            older = await stack.enter_async_context(with_file(nats_server.url, 100, min_run_s=1))
        await eventually(lambda: leads(older))
        assert await configured(older) == [2]


async def test_a_newer_file_is_put_in_force_and_outlasts_its_gateway(nats_server):
    async with with_file(nats_server.url, 100, min_run_s=1) as leader:
        async with with_file(nats_server.url, 200, min_run_s=2):
            assert await leads(leader)
        assert await configured(leader) == [1, 2]


async def test_a_heartbeat_is_answered_only_while_its_cluster_counts_as_heard(nats_server):
    async with (
        RunningGateway(nats_server.url, silent_after_s=1) as gateway,
        ScriptedEdge(nats_server.url) as edge,
    ):
        await eventually(lambda: gateway.events("cluster.silent"))
        await eventually(lambda: is_answered(edge, timeout_s=0.2))
        assert await gateway.events("cluster.heard")
        await eventually(lambda: is_silent(gateway))
        assert not await is_answered(edge)


async def test_an_answer_is_never_sent_into_the_log(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        heartbeat = msgspec.json.encode(Heartbeat("s", None, 0))
        await edge.client.publish(SUBJECTS.heartbeats("a"), heartbeat, reply=SUBJECTS.decisions)
        await edge.assigned(lambda assignments: assignments.since is None)
        assert await is_answered(edge, PATIENCE_S)
        assert (await edge.jetstream.stream_info(SUBJECTS.stream)).state.last_seq == 1
        await gateway.submit()


async def test_declaring_a_cluster_lost_needs_consent_and_frees_its_jobs(nats_server):
    async def lost(*arguments, typed=""):
        env = {"SPANLOOM_URL": f"http://127.0.0.1:{gateway.port}", "SPANLOOM_TOKEN": TOKEN}
        return await asyncio.to_thread(CliRunner(env=env).invoke, main, ["lost", *arguments], typed)

    async with (
        RunningGateway(nats_server.url, silent_after_s=3) as gateway,
        ScriptedEdge(nats_server.url) as edge,
    ):
        async with edge.beating():
            await edge.report()
            job = await gateway.submit("stranded")
            (part,) = (await edge.assigned()).parts
            await edge.observe(PartHeld("a", part.attempt))
            await edge.assigned(lambda it: it.parts and it.parts[0].step == Step.RUN)
            await edge.observe(PartStarted("a", part.attempt))
        await eventually(lambda: is_silent(gateway))

        assert (await gateway.call("POST", "/v1/clusters/b/lost"))[0] == 404
        declined = await lost("a", typed="n\n")
        assert declined.exit_code == 1
        assert all(words in declined.stderr for words in ("1 job: stranded", "runs twice", "--yes"))
        assert (await gateway.get(f"/v1/jobs/{job}"))["state"] == "running"

        loss = json.loads((await lost("a", "--yes", "--json")).stdout)
        assert loss == {"cluster": "a", "jobs": [{"id": job, "name": "stranded", "tenant": "default"}]}
        assert [event["actor"] for event in await gateway.events("cluster.lost")] == ["admin"]
        await eventually(lambda: is_queued(gateway, job))


async def is_silent(gateway):
    return (await gateway.get("/v1/gateways"))["edges"][0]["silent"]


async def is_queued(gateway, job):
    return (await gateway.get(f"/v1/jobs/{job}"))["state"] == "queued"
