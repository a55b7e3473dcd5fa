"""Snapshots, archiving and purging, on a real NATS server."""

import asyncio
import json
import shutil

import pytest

from spanloom_gateway.audit.verify import verify
from spanloom_gateway.fold import archive
from spanloom_gateway.fold.archive import Archive
from spanloom_gateway.runtime.history import archiver, compaction
from spanloom_gateway.runtime.log.live import Log, Retention
from spanloom_gateway.runtime.log.snapshot_store import bucket_of, load_snapshot, store_snapshot
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_schemas.log import chain
from tests.support.connected import connected
from tests.support.log_builder import SUBJECTS, LogBuilder, batch
from tests.support.running_gateway import RunningGateway, ScriptedEdge, eventually


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    """With a short memory for hashes, a short log does what a long one does."""
    monkeypatch.setattr(compaction, "_EVERY_S", 0.05)
    monkeypatch.setattr(chain, "_REMEMBERED", 4)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
async def connection(nats_server):
    async with connected(nats_server.url) as connection:
        yield connection


def archiving_gateway(nats_server, folder):
    gateway = RunningGateway(nats_server.url)
    gateway.settings["retention"] = Retention(folder, snapshot_every=5)
    return gateway


async def stream_state(connection):
    return (await connection.jetstream.stream_info(SUBJECTS.stream)).state


async def until_purged(connection, before):
    async def is_purged():
        return (await stream_state(connection)).first_seq >= before

    await eventually(is_purged)


async def until_warned(caplog, words):
    async def has_warned():
        return words in caplog.text

    await eventually(has_warned)


async def fill(gateway, count=30):
    for number in range(count):
        await gateway.submit(f"j{number}", command=["true"])
    return await gateway.get("/v1/jobs")


async def purged_region(nats_server, connection, folder):
    async with archiving_gateway(nats_server, folder) as gateway:
        jobs = await fill(gateway)
        await until_purged(connection, 20)
    return jobs


async def test_a_gateway_starts_from_the_snapshot_and_needs_no_archive(nats_server, connection, folder):
    jobs = await purged_region(nats_server, connection, folder)
    async with archiving_gateway(nats_server, None) as gateway:
        assert await gateway.get("/v1/jobs") == jobs
        for path in ("/v1/audit/export", "/v1/events?since=0"):
            assert (await gateway.call("GET", path))[1]["code"] == "archived"


async def test_export_and_events_reach_back_across_a_purge(nats_server, connection, folder):
    await purged_region(nats_server, connection, folder)
    async with archiving_gateway(nats_server, folder) as gateway:
        head = chain.Head(**await gateway.get("/v1/audit/head"))
        for since in (0, 3, 25, head.sequence - 1):
            lines = await gateway.export(f"?since={since}")
            assert (len(lines), verify(lines)) == (head.sequence - since, head)
        async with gateway.http.get("/v1/events?since=0") as response:
            sequences = []
            while len(sequences) < head.sequence:
                if (line := await response.content.readline()).startswith(b"data:"):
                    sequences.append(json.loads(line[5:])["sequence"])
        assert sequences == list(range(1, head.sequence + 1))


async def test_a_follower_that_a_purge_overtakes_reads_on_in_the_archive(nats_server, connection, folder):
    async with archiving_gateway(nats_server, folder) as gateway:
        follower, unaided = (Log(connection, SUBJECTS, Retention(each)) for each in (folder, None))
        await follower.open(1)
        await fill(gateway)
        await until_purged(connection, 20)
        head = chain.Head(**await gateway.get("/v1/audit/head"))
        reading = asyncio.create_task(follower.run())
        await asyncio.wait_for(follower.wait_for_sequence(head.sequence), 30)
        reading.cancel()
        assert (follower.fold.chain.head, len(follower.fold.state.jobs)) == (head, 30)
        with pytest.raises(GatewayError, match="record 1 is missing"):
            await unaided.run()


async def until_whole(gateway, folder):
    head = chain.Head(**await gateway.get("/v1/audit/head"))

    async def is_whole():
        return Archive(folder).head().sequence >= head.sequence

    await eventually(is_whole)


@pytest.mark.parametrize("has", ["nothing", "the beginning"])
async def test_a_gateway_copies_what_was_purged_from_another_and_then_outlives_it(
    nats_server, connection, folder, tmp_path, monkeypatch, has
):
    monkeypatch.setattr(archive, "_MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(archiver, "MAX_MESSAGE_BYTES", 300)
    monkeypatch.setattr(compaction, "_RETRY_AFTER_FAILURE_S", 0.1)
    own = tmp_path / "own"
    if has == "the beginning":
        async with archiving_gateway(nats_server, own) as gateway:
            await fill(gateway, 3)
            await until_whole(gateway, own)
    async with archiving_gateway(nats_server, folder) as first:
        await fill(first)
        await until_purged(connection, 20)
        await fill(first)
        await until_whole(first, folder)
        assert len(Archive(folder).starts()) > 1
        async with archiving_gateway(nats_server, own) as second:
            await until_whole(second, own)
    shutil.rmtree(folder)
    async with archiving_gateway(nats_server, own) as second:
        assert verify(await second.export()) == chain.Head(**await second.get("/v1/audit/head"))
        await fill(second)
        await until_purged(connection, 70)


async def test_nothing_is_purged_that_a_live_gateway_has_yet_to_archive(
    nats_server, connection, folder, tmp_path
):
    (broken := tmp_path / "broken").write_text("a file")
    async with archiving_gateway(nats_server, folder) as leader:
        async with archiving_gateway(nats_server, broken) as follower:
            await fill(leader)
            await until_whole(leader, folder)
            await eventually(lambda: load_snapshot(connection, SUBJECTS))
            await asyncio.sleep(2)
            assert (await stream_state(connection)).first_seq == 1
            assert b"spanloom_archive_lag_records 31.0" in await follower.get("/metrics")
        await until_purged(connection, 20)


async def test_gateways_that_share_a_folder_take_turns_quietly(nats_server, connection, folder, caplog):
    async with archiving_gateway(nats_server, folder) as leader, archiving_gateway(nats_server, folder):
        await fill(leader, 60)
        await until_purged(connection, 50)
        await until_whole(leader, folder)
    assert verify(Archive(folder).texts()).sequence == 61
    assert "cannot archive" not in caplog.text


async def test_the_last_decision_is_never_purged(nats_server, connection, folder):
    async with archiving_gateway(nats_server, folder) as gateway, ScriptedEdge(nats_server.url) as edge:
        await fill(gateway, 3)
        for counter in range(40):
            last = await edge.publish(batch(counter=counter))
        await until_purged(connection, 4)

        async def is_archived():
            return Archive(folder).head().sequence == last

        await eventually(is_archived)
        await asyncio.sleep(0.3)
        assert (await stream_state(connection)).first_seq == 4
        await gateway.submit("fenced")


@pytest.mark.parametrize("trouble", ["none", "unwritable", "foreign"])
async def test_nothing_is_purged_without_a_sound_archive(nats_server, connection, folder, caplog, trouble):
    if trouble == "unwritable":
        folder.write_text("a file")
    async with archiving_gateway(nats_server, None) as gateway:
        await fill(gateway)
    if trouble == "foreign":
        Archive(folder).append(chain.ORIGIN, LogBuilder().entries)
    async with archiving_gateway(nats_server, None if trouble == "none" else folder) as gateway:
        await fill(gateway)
        await eventually(lambda: load_snapshot(connection, SUBJECTS))
        await until_warned(caplog, "" if trouble == "none" else "cannot archive")
        assert (await stream_state(connection)).first_seq == 1


async def test_a_damaged_snapshot_is_ignored_for_the_archive(nats_server, connection, folder, caplog):
    jobs = await purged_region(nats_server, connection, folder)
    await store_snapshot(connection, SUBJECTS, b"damaged")
    with pytest.raises(GatewayError, match=r"lacks \d+ of its"):
        await archiving_gateway(nats_server, None).__aenter__()
    caplog.clear()
    async with archiving_gateway(nats_server, folder) as gateway:
        assert await gateway.get("/v1/jobs") == jobs
    assert "the snapshot is ignored, and the whole log is read: it is damaged" in caplog.text


async def test_chunks_that_a_killed_gateway_left_go_with_the_next_snapshot(nats_server, connection):
    async with RunningGateway(nats_server.url):
        await store_snapshot(connection, SUBJECTS, b"first")
    jetstream, bucket = connection.jetstream, bucket_of(SUBJECTS)
    store = await jetstream.object_store(bucket)
    await store.put("format-0", b"for a gateway that is rolled back")
    await jetstream.publish(f"$O.{bucket}.C.unfinished", b"half")
    await store_snapshot(connection, SUBJECTS, b"second")
    assert await load_snapshot(connection, SUBJECTS) == b"second"
    assert (await store.get("format-0")).data == b"for a gateway that is rolled back"
    assert (await store.status()).stream_info.state.messages == 4  # a chunk and a description of each


async def test_another_logs_snapshot_is_ignored(nats_server, connection, caplog):
    async with archiving_gateway(nats_server, None) as gateway:
        await fill(gateway, 10)
        await eventually(lambda: load_snapshot(connection, SUBJECTS))
    await connection.jetstream.delete_stream(SUBJECTS.stream)
    async with RunningGateway(nats_server.url) as gateway:
        jobs = await fill(gateway, 20)
    caplog.clear()
    async with RunningGateway(nats_server.url) as gateway:
        assert await gateway.get("/v1/jobs") == jobs
    assert "the snapshot is ignored" in caplog.text


async def test_a_lost_stream_is_not_begun_afresh_over_an_archive(nats_server, connection, folder):
    await purged_region(nats_server, connection, folder)
    await connection.jetstream.delete_stream(SUBJECTS.stream)
    with pytest.raises(GatewayError, match=r"does not exist. Rebuild it with `spanloom restore`"):
        await archiving_gateway(nats_server, folder).__aenter__()
    shutil.rmtree(folder)
    async with archiving_gateway(nats_server, folder) as gateway:
        assert (await gateway.get("/v1/jobs"))["jobs"] == []
