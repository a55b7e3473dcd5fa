"""The log on a real NATS server: fencing, group commit, and what goes wrong."""

import asyncio
import hashlib
import json
import shutil

import pytest

from spanloom_gateway.audit.verify import verify
from spanloom_gateway.runtime.process.errors import GatewayError
from tests.support.log_builder import SUBJECTS, batch, inventory_report
from tests.support.running_gateway import RunningGateway, ScriptedEdge, eventually


async def names(gateway):
    return sorted(job["name"] for job in (await gateway.get("/v1/jobs?limit=1000"))["jobs"])


async def test_a_new_log_opens_once_and_each_start_raises_the_epoch(nats_server):
    async with RunningGateway(nats_server.url) as first:
        await first.submit("kept", command=["true"])
    async with RunningGateway(nats_server.url) as second:
        assert await names(second) == ["kept"]
        records = await second.records()
    assert [(body["epoch"], [event["type"] for event in body["events"]]) for body in records] == [
        (1, ["log.opened.v1", "writer.started.v1", "region.configured.v1"]),
        (1, ["job.submitted.v1"]),
        (2, ["writer.started.v1"]),
    ]
    assert records[0]["events"][2]["actor"] == "operator"


async def test_many_submissions_share_a_record(nats_server):
    async with RunningGateway(nats_server.url) as gateway:
        ids = await asyncio.gather(*(gateway.submit(f"j{index}") for index in range(200)))
        assert len(set(ids)) == len(await names(gateway)) == 200
        assert len(await gateway.records()) < 100


async def test_large_submissions_are_spread_over_records(nats_server):
    async with RunningGateway(nats_server.url) as gateway:
        noise = [hashlib.shake_128(bytes([index])).hexdigest(120_000) for index in range(20)]
        await asyncio.gather(*(gateway.submit(env={"NOISE": text}) for text in noise))
        lines = await gateway.export()
        assert verify(lines).sequence == len(lines)
        assert len(await names(gateway)) == 20


async def test_killing_nats_under_load_loses_and_repeats_no_job(nats_server):
    async def submit_until_acknowledged(gateway, name):
        async def acknowledged():
            status, _ = await gateway.call(
                "POST", "/v1/jobs", {"name": name, "gpus": 8}, Idempotency_Key=name
            )
            assert status in (201, 503)
            return status == 201

        await eventually(acknowledged)

    async def client(gateway, number):
        for index in range(30):
            await submit_until_acknowledged(gateway, f"c{number}-{index}")

    async with RunningGateway(nats_server.url) as gateway:
        load = asyncio.gather(*(client(gateway, number) for number in range(10)))
        await gateway.reach(5)
        nats_server.kill()
        await gateway.until_status("/readyz", 503)
        assert not load.done()
        await asyncio.to_thread(nats_server.start)
        await load
    async with RunningGateway(nats_server.url) as restarted:
        assert await names(restarted) == sorted(f"c{n}-{index}" for n in range(10) for index in range(30))


class CuttingProxy:
    """Stands before NATS. Once armed, it cuts the connection at the next write of decisions."""

    def __init__(self, port, stores):
        self.port, self.stores, self.armed = port, stores, False

    async def serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        answers = asyncio.create_task(self._relay(from_server, to_client))
        while data := await from_client.read(65536):
            if self.armed and b"HPUB " + SUBJECTS.decisions.encode() in data:
                self.armed = False
                answers.cancel()
                if self.stores:
                    to_server.write(data)
                    await from_server.readuntil(b'"seq":')
                break
            to_server.write(data)
        answers.cancel()
        to_server.close()
        to_client.close()

    async def _relay(self, reader, writer):
        while data := await reader.read(65536):
            writer.write(data)


@pytest.mark.parametrize("stores", [True, False], ids=["its acknowledgement", "the write"])
async def test_a_job_is_recorded_once_when_the_connection_loses(nats_server, stores):
    proxy = CuttingProxy(nats_server.port, stores)
    async with (
        await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as server,
        RunningGateway(f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}") as gateway,
    ):
        proxy.armed = True
        await gateway.submit("once")
        assert not proxy.armed
        await gateway.submit("next")
        assert [event["spec"]["name"] for event in await gateway.events("job.submitted")] == ["once", "next"]


async def test_malformed_and_repeated_observations_are_counted_and_change_nothing(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await edge.report(nodes=1)
        await edge.report(nodes=2)
        for data in (batch(inventory_report("a", 1)), b"", b"\xff{", batch(inventory_report("b"), counter=9)):
            last = await edge.publish(data)
        await gateway.reach(last)
        metrics = (await gateway.get("/metrics")).decode().splitlines()
        assert "spanloom_observations_set_aside_total 3.0" in metrics
        assert "spanloom_observations_repeated_total 1.0" in metrics
        assert 'spanloom_gpus{cluster="a",model="H100"} 16.0' in metrics
        await gateway.submit()
        assert verify(await gateway.export()).sequence > last


async def test_a_long_log_is_read_whole(nats_server):
    async with RunningGateway(nats_server.url), ScriptedEdge(nats_server.url) as edge:
        for first in range(0, 1200, 50):  # each is synced, so all at once would outlast the publisher's wait
            await asyncio.gather(*(edge.publish(batch(session=str(first + at))) for at in range(50)))
        for _ in range(10):
            await edge.publish(batch(session="s" * 900_000))
    async with RunningGateway(nats_server.url) as gateway:
        assert verify(await gateway.export()).sequence == 1212


async def test_an_unknown_decision_stops_this_gateway_and_the_next(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        head = await gateway.get("/v1/audit/head")
        body = {"format": 1, "incarnation": 1, "epoch": 2, "read": 1, "events": [{"type": "job.cloned.v1"}]}
        digest = hashlib.sha256(f"record {head['hash']}\n{json.dumps(body)}".encode()).hexdigest()
        await edge.publish(json.dumps({"hash": digest, "body": body}).encode(), SUBJECTS.decisions)
        with pytest.raises(GatewayError, match=r"record 2: .*job\.cloned\.v1"):
            await gateway.stopped()
    with pytest.raises(GatewayError, match="record 2"):
        await RunningGateway(nats_server.url).__aenter__()


async def test_a_purged_log_stops_this_gateway_and_the_next(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await edge.jetstream.purge_stream(SUBJECTS.stream)
        assert (await gateway.call("POST", "/v1/jobs", {"name": "j", "gpus": 8}))[0] == 503
        with pytest.raises(GatewayError, match="no longer holds record 1"):
            await gateway.stopped()
    with pytest.raises(GatewayError, match="lacks 1 of its 1 records"):
        await RunningGateway(nats_server.url).__aenter__()


async def test_a_server_that_comes_back_without_its_store_stops_the_gateway(nats_server):
    async with RunningGateway(nats_server.url) as gateway:
        nats_server.kill()
        shutil.rmtree(nats_server.folder)
        await asyncio.to_thread(nats_server.start)
        with pytest.raises(GatewayError, match="no longer holds record 1"):
            await gateway.stopped()


@pytest.mark.parametrize(
    "setting", [{"max_age": 3600}, {"max_msgs": 5}, {"storage": "memory"}, {"deny_delete": False}], ids=str
)
async def test_a_stream_that_could_lose_history_is_refused(nats_server, setting):
    async with ScriptedEdge(nats_server.url) as edge:
        settings = {"name": SUBJECTS.stream, "subjects": [SUBJECTS.log], "deny_delete": True} | setting
        await edge.jetstream.add_stream(**settings)
    with pytest.raises(GatewayError, match=f"not safe to keep a log in: {next(iter(setting))} is"):
        await RunningGateway(nats_server.url).__aenter__()


async def test_more_replicas_than_servers_are_refused(nats_server):
    with pytest.raises(GatewayError, match="3 replica"):
        await RunningGateway(nats_server.url, replicas=3).__aenter__()


async def test_an_old_server_is_refused():
    async def old_server(reader, writer):
        writer.write(b'INFO {"version":"2.10.26","max_payload":1048576}\r\n')
        await reader.readuntil(b"PING\r\n")
        writer.write(b"PONG\r\n")
        await reader.read()
        writer.close()

    async with await asyncio.start_server(old_server, "127.0.0.1", 0) as server:
        with pytest.raises(GatewayError, match=r"2\.10\.26 is too old"):
            await RunningGateway(f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}").__aenter__()
