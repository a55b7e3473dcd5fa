"""Every gateway's probe, status and metrics say when the region cannot decide or write."""

import asyncio
import signal
import time

from spanloom_gateway.core.decide import dispatch
from spanloom_gateway.runtime.leader import decider
from spanloom_gateway.runtime.log import writer
from spanloom_gateway.runtime.process import watchdog
from tests.support.running_gateway import RunningGateway


async def expect_trouble(gateway, code, words):
    await gateway.until_status("/readyz", 503)
    assert words in (await gateway.call("GET", "/readyz"))[1]["detail"]
    assert (await gateway.get("/v1/region"))["trouble"]["code"] == code
    assert f'spanloom_trouble{{cause="{code}"}} 1.0'.encode() in await gateway.get("/metrics")


def divide_by_zero(*_):
    raise ZeroDivisionError("in a job of a tenant with a secret name")


async def test_rounds_that_keep_failing_make_every_gateway_unready_until_one_succeeds(
    nats_server, monkeypatch
):
    async with RunningGateway(nats_server.url) as leader, RunningGateway(nats_server.url) as follower:
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "run_round", divide_by_zero)
            await leader.submit()
            for gateway in (leader, follower):
                await expect_trouble(gateway, "cannot_decide", "rounds hit a fault")
                assert "secret" not in str(await gateway.call("GET", "/readyz"))
                assert (await gateway.call("GET", "/readyz?local=true"))[0] == 200
            assert (await leader.call("DELETE", "/v1/tokens/none"))[0] == 404  # a command is no round
            assert (await leader.call("GET", "/readyz"))[0] == 503
        for gateway in (leader, follower):
            await gateway.until_status("/readyz", 200)


async def test_a_jobs_fault_is_logged_and_counted_and_leaves_the_region_ready(
    nats_server, monkeypatch, caplog
):
    def with_a_fault(*arguments, **options):
        monkeypatch.undo()
        proposal = decider.next_record(*arguments, **options)
        try:
            divide_by_zero()
        except ZeroDivisionError as error:
            proposal.job_errors = {"5be1c07a93d4": error}
        return proposal

    async with RunningGateway(nats_server.url) as gateway:
        monkeypatch.setattr(decider, "next_record", with_a_fault)
        await gateway.submit()
        assert b"spanloom_job_faults_total 1.0" in await gateway.get("/metrics")
        assert ("job 5be1c07a93d4" in caplog.text, "in divide_by_zero" in caplog.text) == (True, True)
        assert (await gateway.call("GET", "/readyz"))[0] == 200


async def test_a_server_that_stays_connected_but_answers_nothing_makes_an_idle_gateway_unready(
    nats_server, monkeypatch
):
    monkeypatch.setattr(writer, "_STALLED_AFTER_S", 2)
    async with RunningGateway(nats_server.url) as gateway:
        nats_server.send_signal(signal.SIGSTOP)
        await gateway.until_status("/readyz", 503)
        assert (await gateway.get("/v1/region"))["trouble"]["code"] == "cannot_write"
        nats_server.send_signal(signal.SIGCONT)
        await gateway.until_status("/readyz", 200)


async def test_a_stuck_event_loop_logs_where_it_is(monkeypatch, caplog):
    def never_yields():
        deadline_s = time.monotonic() + 60
        while "in never_yields" not in caplog.text:
            assert time.monotonic() < deadline_s

    monkeypatch.setattr(watchdog, "_CHECK_EVERY_S", 0.02)
    watching = asyncio.create_task(watchdog.watch_event_loop())
    await asyncio.sleep(0)
    never_yields()
    watching.cancel()
