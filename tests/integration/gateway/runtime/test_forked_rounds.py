"""A round that a fork finishes, in a live gateway, and what may befall the gateway meanwhile."""

import asyncio
import contextlib
import os
import signal
import time

import aiohttp
import psutil
import pytest

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide import dispatch
from spanloom_gateway.runtime.leader import decider
from spanloom_schemas.log.observations import HealthChanged
from tests.support.running_gateway import RunningGateway, ScriptedEdge, Stall, eventually, leads


class LongRound:
    """The first round to find a job of this name waiting goes to a fork, which stops until it is resumed."""

    name = "slow"

    def __init__(self, monkeypatch):
        self._run_round = dispatch.run_round
        self._gateway, self._has_begun, self.process = os.getpid(), False, None
        self.decides = True
        monkeypatch.setattr(dispatch, "run_round", self._round)

    def _round(self, state, *arguments):
        if not self._has_begun and any(job.spec.name == self.name for job in state.jobs.values()):
            self._has_begun = True
            effort.spend(effort.MAX_INLINE_STEPS + 1)
            assert os.getpid() != self._gateway
            os.kill(os.getpid(), signal.SIGSTOP)
            if not self.decides:
                return []
        return self._run_round(state, *arguments)

    async def begin(self, gateway):
        """Returns the id of the job that the fork is to place."""

        async def stopped_child():
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if child.status() == psutil.STATUS_STOPPED:
                        return child
            return None

        job = await gateway.submit(self.name)
        self.process = await eventually(stopped_child)
        return job

    def send_signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.send_signal(number)

    async def is_gone(self):
        """A zombie is not."""
        return not self.process.is_running()


@pytest.fixture
def long_round(monkeypatch):
    made = LongRound(monkeypatch)
    yield made
    if made.process:
        made.send_signal(signal.SIGKILL)


@pytest.fixture
def send(monkeypatch):
    """Starts a request, and returns its task once the leader has its command."""
    arrived, execute = asyncio.Queue(), decider.Decider.execute

    async def noted(self, command):
        arrived.put_nowait(command)
        await execute(self, command)

    async def start(gateway, *request, **headers):
        while not arrived.empty():
            arrived.get_nowait()
        task = asyncio.create_task(gateway.call(*request, **headers))
        await asyncio.wait_for(arrived.get(), 30)
        return task

    monkeypatch.setattr(decider.Decider, "execute", noted)
    monkeypatch.setattr(decider, "ANSWER_WITHIN_S", 60)
    return start


async def placements(gateway, count=1):
    """Waits for that many, and returns the job and the epoch of each."""

    async def enough():
        found = [
            (event["attempt"]["job"], body["epoch"])
            for body in await gateway.records()
            for event in body["events"]
            if event["type"] == "gang.placed.v1"
        ]
        return found if len(found) >= count else None

    return await eventually(enough)


async def follows(gateway):
    return not await leads(gateway)


async def test_reads_go_on_and_nothing_is_applied_until_the_fork_has_decided(nats_server, long_round):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await gateway.reach(await edge.report())
        job = await long_round.begin(gateway)
        read = (await gateway.get("/v1/audit/head"))["sequence"]
        observed = await edge.observe(HealthChanged("a", "elsewhere", "down"))
        assert (await gateway.get(f"/v1/jobs/{job}"))["state"] == "queued"
        assert (await gateway.get("/v1/audit/head"))["sequence"] == read < observed
        long_round.send_signal(signal.SIGCONT)
        assert (await edge.assigned()).parts[0].attempt.job == job
        assert await placements(gateway) == [(job, 1)]
        assert await long_round.is_gone()


async def test_the_time_that_a_fork_takes_is_not_taken_from_the_edges(nats_server, long_round):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await gateway.reach(await edge.report())
        await long_round.begin(gateway)
        resumed_s = time.time()
        long_round.send_signal(signal.SIGCONT)
        (placed,) = await eventually(lambda: gateway.events("gang.placed"))
        assert placed["at_s"] >= resumed_s
        assert placed["hold_by_s"] - placed["at_s"] == pytest.approx(30, abs=1e-4)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGCONT], ids=["is_killed", "decides_nothing"])
async def test_reports_that_waited_for_a_fork_come_before_the_next_round(nats_server, long_round, ending):
    """Or it would abort a gang whose edge had answered in time."""
    long_round.decides = False
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await gateway.reach(await edge.report())
        await long_round.begin(gateway)
        reports = [await edge.observe(HealthChanged("a", "elsewhere", "down")) for _ in range(3)]
        long_round.send_signal(ending)
        await placements(gateway)
        (placing,) = [body for body in await gateway.records() if "gang.placed" in str(body)]
        assert placing["read"] >= reports[-1]


async def test_a_leader_that_is_stopped_ends_its_fork_and_a_standby_takes_over(nats_server, long_round, send):
    async with (
        RunningGateway(nats_server.url) as first,
        RunningGateway(nats_server.url) as second,
        ScriptedEdge(nats_server.url) as edge,
    ):
        await first.reach(await edge.report())
        job = await long_round.begin(first)
        waiting = await send(first, "POST", "/v1/jobs", {"name": "late", "gpus": 8}, Idempotency_Key="k")
        first.task.cancel()
        await asyncio.gather(first.task, return_exceptions=True)
        assert await long_round.is_gone()
        with contextlib.suppress(aiohttp.ClientError):
            assert (await waiting)[0] == 503
        await eventually(lambda: leads(second))
        late = await second.submit("late", {"Idempotency_Key": "k"})
        assert await placements(second, 2) == [(job, 2), (late, 2)]


@pytest.mark.parametrize("fork", ["hangs", "places", "decides_nothing"])
async def test_a_leader_that_loses_its_lease_writes_and_answers_nothing_stale(
    nats_server, long_round, send, fork
):
    long_round.decides = fork != "decides_nothing"
    async with (
        Stall(nats_server.port) as stall,
        RunningGateway(stall.url, hold_timeout_s=600) as first,
        RunningGateway(nats_server.url, hold_timeout_s=600) as second,
        ScriptedEdge(nats_server.url) as edge,
    ):
        await first.reach(await edge.report())
        job = await long_round.begin(first)
        stall.flowing.clear()
        await eventually(lambda: leads(second))
        unseen = await second.submit("unseen")
        assert (await second.call("PATCH", f"/v1/jobs/{job}", {"suspended": True}))[0] == 200
        # On the state that the fork began with, this would change nothing, and so succeed.
        resuming = await send(first, "PATCH", f"/v1/jobs/{job}", {"suspended": False})
        if fork != "hangs":
            long_round.send_signal(signal.SIGCONT)
            await eventually(long_round.is_gone)
        stall.flowing.set()
        await eventually(lambda: follows(first))
        await eventually(long_round.is_gone)
        assert (await resuming)[0] == 503
        assert await placements(first, 2) == [(job, 2), (unseen, 2)]
        assert (await first.call("DELETE", f"/v1/jobs/{unseen}"))[0] == 200


@pytest.mark.parametrize("fork_ends_first", [True, False])
async def test_a_round_and_its_waiting_commands_outlast_a_restart_of_nats(
    nats_server, long_round, send, fork_ends_first
):
    async with RunningGateway(nats_server.url) as gateway:
        async with ScriptedEdge(nats_server.url) as edge:
            await gateway.reach(await edge.report())
        job = await long_round.begin(gateway)
        waiting = await send(gateway, "POST", "/v1/jobs", {"name": "late", "gpus": 8})
        nats_server.kill()
        await gateway.until_status("/readyz", 503)
        if fork_ends_first:
            long_round.send_signal(signal.SIGCONT)
            await eventually(long_round.is_gone)
        assert (await gateway.get(f"/v1/jobs/{job}"))["state"] == "queued"
        restarted_s = time.time()
        await asyncio.to_thread(nats_server.start)
        await gateway.until_status("/readyz", 200)
        long_round.send_signal(signal.SIGCONT)
        status, late = await waiting
        assert status == 201
        assert await placements(gateway, 2) == [(job, 1), (late["id"], 1)]
        assert (await gateway.events("gang.placed"))[0]["at_s"] >= restarted_s
        assert await long_round.is_gone()
