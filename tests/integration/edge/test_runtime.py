"""The live edge against a real nats-server. The tests play the gateway."""

import asyncio
import contextlib
import json
import os
import signal
import sys

import msgspec
import nats
import pytest

from spanloom_edge.backends.local.backend import LocalBackend
from spanloom_edge.backends.local.service import run_local_edge
from spanloom_edge.runtime.connection import stay_connected
from spanloom_edge.runtime.outbox import Outbox
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.observations import (
    CheckpointSaved,
    InventoryReported,
    ObservationBatch,
    PartEnded,
    PartHeld,
    PartStarted,
    SpineReported,
)
from spanloom_schemas.log.packing import pack
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory, NodeGroup
from spanloom_schemas.wire.assignments import Heartbeat, LogReply, LogRequest, Step
from spanloom_schemas.wire.subjects import Subjects, monitor_subject
from tests.support.edge_parts import INVENTORY, attempt, delta, gang, part, whole
from tests.support.edge_processes import FAMILY, alive, eventually, python, said

SUBJECTS = Subjects("west")


class Gateway:
    def __init__(self, client):
        self.client, self.heartbeats, self.batches = client, [], []

    async def open_log(self):
        await self.client.jetstream().add_stream(name=SUBJECTS.stream, subjects=[SUBJECTS.log])

    async def hear(self, message):
        self.heartbeats.append(msgspec.json.decode(message.data, type=Heartbeat))

    async def send(self, message):
        data = message if isinstance(message, bytes) else pack(msgspec.json.encode(message))
        await self.client.publish(SUBJECTS.assignments("a"), data)

    async def run(self, program):
        await eventually(lambda: self.heartbeats)
        await self.send(whole(1, part("j", Step.HOLD, gang(program=program))))
        await self.send(delta(1, 2, part("j", Step.RUN, gang(program=program))))
        await self.observed(PartStarted)

    async def observed(self, kind, count=1):
        async with asyncio.timeout(60):
            while len(found := [each for each in self.events() if isinstance(each, kind)]) < count:
                try:
                    stored = await self.client.jetstream(timeout=1).get_msg(
                        SUBJECTS.stream, len(self.batches) + 1
                    )
                    self.batches.append(msgspec.json.decode(stored.data, type=ObservationBatch))
                except nats.errors.Error:
                    await asyncio.sleep(0.02)
        return found

    def events(self):
        return [event for batch in self.batches for event in batch.events]

    async def log(self, request):
        reply = await self.client.request(SUBJECTS.worker_logs("a"), msgspec.json.encode(request), timeout=30)
        return msgspec.json.decode(reply.data, type=LogReply)


@pytest.fixture
async def gateway(nats_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Gateway(await nats.connect(nats_server.url, reconnect_time_wait=0.1, max_reconnect_attempts=-1))
    await made.client.subscribe(SUBJECTS.heartbeats("a"), cb=made.hear)
    await made.open_log()
    yield made
    await made.client.close()


@pytest.fixture
def edge(nats_server, tmp_path):
    @contextlib.asynccontextmanager
    async def running(inventory=INVENTORY):
        task = asyncio.create_task(serve(nats_server.url, tmp_path, inventory))
        try:
            yield
        finally:
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    return running


def serve(url, data, inventory=INVENTORY):
    hardware = ClusterHardware(inventory)
    return run_local_edge(
        nats_url=url, region="west", cluster="a", hardware=hardware, data=data, max_processes=4
    )


async def test_heartbeats_begin_once_a_late_stream_has_all_the_hardware(gateway, edge):
    names = tuple(f"{index:n>200}" for index in range(10_000))
    await gateway.client.jetstream().delete_stream(SUBJECTS.stream)
    async with edge(Inventory((), INVENTORY.profiles, (NodeGroup(names, "green"),))):
        await asyncio.sleep(0.3)
        assert gateway.heartbeats == []
        await gateway.open_log()
        heartbeat, *_ = await eventually(lambda: gateway.heartbeats)
        await gateway.observed(SpineReported)
    *chunks, _ = gateway.events()
    assert tuple(name for each in chunks for group in each.inventory.groups for name in group.names) == names
    assert [batch.counter for batch in gateway.batches] == list(range(1, heartbeat.reported + 1))
    assert (heartbeat.version, heartbeat.session) == (None, gateway.batches[0].session)


async def test_the_edge_subscribes_to_everything_before_it_publishes(gateway, nats_server, tmp_path):
    sent = bytearray()

    async def relay(edge_reader, edge_writer):
        async def copy(reader, writer, record):
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(2**16):
                    record += data
                    writer.write(data)

        reader, writer = await asyncio.open_connection("127.0.0.1", nats_server.port)
        await asyncio.gather(copy(edge_reader, writer, sent), copy(reader, edge_writer, bytearray()))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        task = asyncio.create_task(serve(f"nats://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", tmp_path))
        await eventually(lambda: gateway.heartbeats)
        task.cancel()
        await asyncio.wait([task])
    before_publishing = sent.partition(b"PUB ")[0].decode()
    subjects = SUBJECTS.assignments("a"), SUBJECTS.worker_logs("a"), monitor_subject(SUBJECTS, "a")
    assert [subject for subject in subjects if f"SUB {subject} " not in before_publishing] == []


async def test_a_job_runs_and_its_log_is_served_in_pieces(gateway, edge):
    async with edge():
        await gateway.run(python("print('x' * 1_200_000)"))
        assert await gateway.observed(PartEnded) == [PartEnded("a", attempt("j"), "finished", "", ((0, 0),))]
        text = b""
        while data := (await gateway.log(LogRequest(attempt("j"), 0, len(text)))).data:
            text += data
        assert text == b"x" * 1_200_000 + b"\n"
        assert "has no log" in (await gateway.log(LogRequest(attempt("j"), 1))).error
        assert "byte -1" in (await gateway.log(LogRequest(attempt("j"), 0, -1))).error
        assert "malformed" in (await gateway.log({"worker": 0})).error


async def test_malformed_assignments_are_skipped_and_compressed_ones_are_read(gateway, edge, caplog):
    async with edge():
        await eventually(lambda: gateway.heartbeats)
        no_devices = whole(1, part("k", Step.HOLD, gang(devices=[])))
        for message in (b"", b"{", b"\xff", b'{"log_id": 1}', no_devices, whole(1, pages=0)):
            await gateway.send(message)
        await gateway.send(whole(1, part("j", Step.HOLD, gang(["n0"] * 30_000, gpus=[]))))
        assert [held.attempt for held in await gateway.observed(PartHeld)] == [attempt("j")]
    assert caplog.text.count("skips a malformed assignment") == 6


async def test_a_gap_asks_for_the_whole_state_without_waiting_for_the_next_beat(gateway, edge, monkeypatch):
    monkeypatch.setattr("spanloom_edge.runtime.heartbeats.HEARTBEAT_INTERVAL_S", 3600)
    async with edge():
        await eventually(lambda: gateway.heartbeats)
        await gateway.send(whole(1))
        await gateway.send(delta(2, 3))
        await eventually(lambda: len(gateway.heartbeats) == 2)
    assert gateway.heartbeats[1].version is None


async def test_an_idle_edge_reports_its_hardware_to_a_new_log(gateway, edge):
    async with edge():
        await eventually(lambda: gateway.heartbeats)
        await gateway.send(whole(7))
        await gateway.send(whole(3, log_id="new"))
        await gateway.observed(InventoryReported, 2)
        await eventually(lambda: (gateway.heartbeats[-1].version, gateway.heartbeats[-1].reported) == (3, 2))


async def test_a_busy_edge_stops_nothing_for_a_new_log(gateway, edge, tmp_path, caplog):
    async with edge():
        await gateway.run(python("wait_for('go')"))
        await gateway.send(whole(9, log_id="new"))
        await eventually(lambda: "stops nothing" in caplog.text)
        (tmp_path / "go").touch()
        assert (await gateway.observed(PartEnded))[0].outcome == "finished"


async def test_work_goes_on_without_nats_and_is_reported_once_afterwards(
    gateway, edge, nats_server, tmp_path
):
    async with edge():
        await gateway.run(python("wait_for('go'); say('done')"))
        nats_server.kill()
        (tmp_path / "go").touch()
        await said(tmp_path / "done")
        await asyncio.to_thread(nats_server.start)
        await gateway.observed(PartEnded)
        await gateway.send(delta(2, 3, part("k", Step.HOLD)))
        await gateway.observed(PartHeld, 2)
    assert [type(each) for each in gateway.events()[2:]] == [PartHeld, PartStarted, PartEnded, PartHeld]


async def test_a_graceful_shutdown_stops_workers_without_blaming_them_and_keeps_holders(gateway, edge):
    async with edge():
        await gateway.run(python("time.sleep(300)"))
        await gateway.send(delta(2, 3, part("holder", Step.RUN, gang(["n1"]))))
        await gateway.observed(PartStarted, 2)
    (ended,) = await gateway.observed(PartEnded)
    assert (ended.attempt.job, ended.outcome, ended.exit_codes) == ("j", "lost", ((0, -15),))
    assert (await gateway.client.jetstream().stream_info(SUBJECTS.stream)).state.messages == len(
        gateway.batches
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process inherit orphans")
async def test_sigkill_to_the_edges_process_group_leaves_no_orphans(gateway, nats_server, tmp_path, request):
    script = (
        f"import asyncio, pathlib, sys; sys.path.insert(0, {str(request.config.rootpath)!r})\n"
        "from tests.integration.edge.test_runtime import serve\n"
        f"asyncio.run(serve({nats_server.url!r}, pathlib.Path()))"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, start_new_session=True)
    try:
        await gateway.run(python(FAMILY + "say('supervisor', os.getppid()); time.sleep(300)"))
        family = [int(await said(tmp_path / "supervisor")), *json.loads(await said(tmp_path / "family0"))]
        assert alive(family) == family
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
    await eventually(lambda: not alive(family))


async def test_an_edge_that_never_reached_nats_still_shuts_down(nats_server, edge, caplog):
    nats_server.kill()
    async with edge():
        await eventually(lambda: "keeps trying" in caplog.text)


async def test_a_connection_that_closed_for_good_is_replaced(nats_server):
    clients = []

    async def duty(client):
        clients.append(client)

    task = asyncio.create_task(stay_connected(nats_server.url, "edge a", [duty]))
    await (await eventually(lambda: clients))[0].close()
    await eventually(lambda: len(clients) == 2)
    assert clients[1].is_connected
    task.cancel()
    await asyncio.wait([task])
    assert clients[1].is_closed


async def test_a_bad_url_or_data_folder_is_an_input_error(nats_server, tmp_path):
    with pytest.raises(InputError, match="--nats-url"):
        await serve("nats://127.0.0.1:port", tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot keep logs"):
        await serve(nats_server.url, tmp_path / "file")


async def test_a_batch_whose_acknowledgement_is_lost_is_stored_once(gateway):
    stored = []
    outbox = Outbox(SUBJECTS.observations("a"), "s", lambda batch, sequence: stored.append(sequence))
    outbox.add(PartStarted("a", attempt("j")))
    cut_short = asyncio.create_task(outbox.deliver(gateway.client))
    await asyncio.sleep(0)
    cut_short.cancel()
    await gateway.observed(PartStarted)
    assert stored == []
    outbox.add(PartEnded("a", attempt("j"), "finished"))
    again = asyncio.create_task(outbox.deliver(gateway.client))
    await outbox.emptied()
    again.cancel()
    assert stored == [1, 2]


async def test_a_long_backlog_keeps_each_parts_newest_checkpoint_in_its_place(gateway):
    outbox = Outbox(SUBJECTS.observations("a"), "s", lambda batch, sequence: None)
    for step in range(20_000):
        outbox.add(CheckpointSaved("a", attempt("j"), f"/c/{step}", step))
    outbox.add(PartEnded("a", attempt("j"), "finished"))
    delivery = asyncio.create_task(outbox.deliver(gateway.client))
    await gateway.observed(PartEnded)
    delivery.cancel()
    assert [each.step for each in gateway.events()[:-1]] == [*range(4096), 19_999]


async def test_a_fault_in_carrying_out_an_assignment_ends_the_edge(
    nats_server, gateway, tmp_path, monkeypatch
):
    monkeypatch.setattr(LocalBackend, "execute", lambda self, instruction: 1 / 0)
    edge = asyncio.create_task(serve(nats_server.url, tmp_path))
    await gateway.observed(SpineReported)
    await gateway.client.publish(
        SUBJECTS.assignments("a"), msgspec.json.encode(whole(1, part("j", Step.HOLD)))
    )
    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(edge, 30)


async def test_observations_that_outgrow_a_message_arrive_in_order(gateway):
    outbox = Outbox(SUBJECTS.observations("a"), "s", lambda batch, sequence: None)
    for step in range(600):
        outbox.add(CheckpointSaved("a", attempt("j"), "x" * 4000, step))
    outbox.add(PartEnded("a", attempt("j"), "finished"))
    delivery = asyncio.create_task(outbox.deliver(gateway.client))
    await gateway.observed(PartEnded)
    delivery.cancel()
    assert [each.step for each in gateway.events()[:-1]] == list(range(600))
