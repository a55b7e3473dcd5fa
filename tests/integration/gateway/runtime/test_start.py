"""A gateway that starts before NATS does, as in a first install."""

import asyncio
import contextlib

import aiohttp
import pytest

from spanloom_gateway.api.server import GatewaySettings, run_gateway
from spanloom_gateway.runtime.log import connection
from spanloom_gateway.runtime.process.errors import GatewayError
from tests.support.connected import connected
from tests.support.nats import NatsServer, free_port
from tests.support.nats_cluster import Front, NatsCluster
from tests.support.running_gateway import PATIENCE_S, RunningGateway, eventually

CONNECT_TIMEOUT_S = 1.5


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_TIMEOUT_S", CONNECT_TIMEOUT_S)


class WaitingGateway(RunningGateway):
    """Is entered as soon as it listens."""

    async def _serves(self):
        with contextlib.suppress(aiohttp.ClientError):
            return (await self.call("GET", "/healthz"))[0] == 200

    async def until_waiting(self, caplog, words):
        async def has_logged():
            return words in caplog.text

        await eventually(has_logged)
        status, problem = await self.call("GET", "/readyz?local=true")
        assert (status, problem["detail"]) == (503, "the gateway is waiting for NATS")


@pytest.mark.parametrize("has_proxy", [False, True])
async def test_a_gateway_waits_for_a_server_that_is_not_up(tmp_path, caplog, impatient, has_proxy):
    server = NatsServer(tmp_path)
    with contextlib.closing(Front([server.port])) as front, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        url = (front if has_proxy else server).url.replace("//", "//user:hunter2@")
        async with WaitingGateway(url) as gateway:
            await asyncio.sleep(2 * CONNECT_TIMEOUT_S)
            await gateway.until_waiting(caplog, "waiting for NATS at 127.0.0.1:")
            assert "hunter2" not in caplog.text
            assert caplog.text.count("waiting for NATS") <= 2
            await asyncio.to_thread(server.start)
            await gateway.until_status("/readyz", 200)
            await gateway.submit()


async def test_a_gateway_waits_for_the_servers_to_form_their_cluster(tmp_path, caplog):
    cluster = NatsCluster(tmp_path)
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.kill)
        await asyncio.to_thread(cluster.start_one, "n0")
        async with WaitingGateway(cluster.servers["n0"].url, replicas=3) as gateway:
            await gateway.until_waiting(caplog, "waiting for NATS: cannot open stream")
            for name in ("n1", "n2"):
                await asyncio.to_thread(cluster.start_one, name)
            await gateway.until_status("/readyz", 200)
            await gateway.submit()


async def test_a_gateway_that_waits_stops_cleanly(caplog):
    async with WaitingGateway(f"nats://127.0.0.1:{free_port()}") as gateway:
        await gateway.until_waiting(caplog, "waiting for NATS")
    assert gateway.task.cancelled()


@pytest.mark.parametrize(
    ("settings", "replicas", "words"),
    [
        ("authorization { token: secret }", 1, "Authorization Violation"),
        ("jetstream {}", 3, "non-clustered"),
        ("", 1, "Check that the server runs JetStream"),
    ],
)
async def test_a_gateway_exits_when_waiting_cannot_help(tmp_path, impatient, settings, replicas, words):
    server = NatsServer(tmp_path, settings)
    await asyncio.to_thread(server.start)
    try:
        running = run_gateway(GatewaySettings(**RunningGateway(server.url, replicas=replicas).settings))
        with pytest.raises(GatewayError, match=words):
            await asyncio.wait_for(running, PATIENCE_S)
    finally:
        server.kill()


async def test_a_one_off_command_does_not_wait(impatient):
    with pytest.raises(GatewayError, match=r"cannot connect to NATS at nats://127\.0\.0\.1"):
        async with asyncio.timeout(PATIENCE_S), connected(f"nats://127.0.0.1:{free_port()}"):
            pass
