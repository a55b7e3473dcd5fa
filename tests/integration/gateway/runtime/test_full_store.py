"""A real NATS server that runs out of room: at its own limit, at its account's, and on a full disk."""

import asyncio
import contextlib
import os
import subprocess
from pathlib import Path

import nats.js.errors
import psutil
import pytest

from spanloom.errors import CommandError
from spanloom.files.region import load_region
from spanloom.local.data_folder import DataFolder
from spanloom_gateway.audit.verify import verify
from spanloom_gateway.runtime.history import compaction
from spanloom_gateway.runtime.log import reserve, writer
from spanloom_gateway.runtime.log.live import Retention
from spanloom_schemas.log.observations import PartEnded, PartHeld, PartStarted
from spanloom_schemas.spec.region import Region
from spanloom_schemas.wire.assignments import Step
from tests.support import up
from tests.support.connected import connected
from tests.support.nats import NatsServer
from tests.support.running_gateway import PATIENCE_S, RunningGateway, ScriptedEdge, eventually

LIMITS = {
    "server": "jetstream { sync_interval: always, max_file_store: 12MB }",
    "account": """jetstream { sync_interval: always }
        accounts { A { jetstream { max_file: 12MB }, users: [{user: a, password: a}] } }
        no_auth_user: a""",
}


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(reserve, "_CHECK_EVERY_S", 0.3)
    monkeypatch.setattr(compaction, "_EVERY_S", 0.1)
    monkeypatch.setattr(compaction, "_RETRY_AFTER_FAILURE_S", 0.3)


@pytest.fixture
def small_disk(tmp_path):
    """A folder on a file system of 16 MiB, which is mounted only in a namespace of its own."""
    (folder := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not make a mount namespace")
        yield Path(f"/proc/{holder.pid}/root{folder}")


@pytest.fixture(params=list(LIMITS))
def small_server(request, tmp_path):
    server = NatsServer(tmp_path / "nats", LIMITS[request.param])
    server.start()
    yield server
    server.kill()


async def fill_store(connection):
    """Takes all the room that there is, in another stream."""
    await connection.jetstream.add_stream(name="hog", subjects=["hog"])
    for size in (200_000, 1000, 1):
        with contextlib.suppress(nats.js.errors.APIError):
            while True:
                await connection.jetstream.publish("hog", os.urandom(size))


def fill_disk(disk):
    with contextlib.suppress(OSError), (disk / "hog").open("wb", buffering=0) as hog:
        while True:
            hog.write(bytes(4096))


async def until_reserved(connection):
    async def is_reserved():
        with contextlib.suppress(nats.js.errors.NotFoundError):
            stream = await connection.jetstream.stream_info("spanloom_reserve-west", "*.*.*.probe")
            return stream.state.subjects

    await eventually(is_reserved)


async def until_trouble(gateway, code):
    async def has_it():
        return ((await gateway.get("/v1/region"))["trouble"] or {}).get("code") == code

    await eventually(has_it)


async def start(gateway, edge, name):
    job = await gateway.submit(name, gpus=16)
    attempt = (await edge.assigned()).parts[0].attempt
    await edge.observe(PartHeld("a", attempt))
    await edge.assigned(lambda sent: sent.parts and sent.parts[0].step == Step.RUN)
    await edge.observe(PartStarted("a", attempt))
    await until_state(gateway, job, "running")
    return job, attempt


async def until_state(gateway, job, state):
    async def has_it():
        return (await gateway.get(f"/v1/jobs/{job}"))["state"] == state

    await eventually(has_it)


async def test_a_full_store_is_reported_takes_cancels_and_recovers_by_itself(small_server, monkeypatch):
    url = small_server.url
    async with RunningGateway(url) as leader, RunningGateway(url) as follower, ScriptedEdge(url) as edge:
        await edge.report()
        running, attempt = await start(leader, edge, "running")
        waiting = await leader.submit("waiting")
        async with connected(url) as connection:
            await until_reserved(connection)
            with monkeypatch.context() as patch:  # so that the hog has stopped before the reserve is released
                patch.setattr(reserve.Reserve, "_check", lambda _: asyncio.sleep(0))
                await fill_store(connection)
            for gateway in (leader, follower):
                await until_trouble(gateway, "log_full")
                status, problem = await gateway.call("GET", "/readyz")
                assert (status, "is full" in problem["detail"]) == (503, True)
                assert (await gateway.call("GET", "/readyz?local=true"))[0] == 200
                assert b'spanloom_trouble{cause="log_full"} 1.0' in await gateway.get("/metrics")
                status, problem = await gateway.call("POST", "/v1/jobs", {"name": "more", "gpus": 1})
                assert (status, "is full" in problem["detail"]) == (503, True)

            assert (await follower.call("DELETE", f"/v1/jobs/{running}"))[0] < 300
            await eventually(lambda: report_stopped(edge, attempt))

            async def is_free():
                return (await leader.get("/v1/region"))["clusters"][0]["pools"][0]["free_gpus"] == 16

            await eventually(is_free)
            await asyncio.sleep(1)  # in which the reserve's own room must not pass for a recovery
            assert (await leader.call("GET", "/readyz"))[0] == 503
            assert (await leader.get(f"/v1/jobs/{waiting}"))["state"] == "queued"

            await connection.jetstream.delete_stream("hog")
            await follower.until_status("/readyz", 200)
            await edge.assigned(lambda sent: any(part.attempt.job == waiting for part in sent.parts))
            await until_reserved(connection)


async def report_stopped(edge, attempt):
    with contextlib.suppress(nats.js.errors.APIError):  # an edge tries again, too
        return await edge.observe(PartEnded("a", attempt, "stopped"))


@pytest.mark.parametrize("small_server", ["server"], indirect=True)
async def test_a_store_with_no_room_even_for_cancels_says_so(small_server, monkeypatch):
    monkeypatch.setattr(writer, "_STALLED_AFTER_S", 2)
    async with RunningGateway(small_server.url) as gateway, connected(small_server.url) as connection:
        job = await gateway.submit()
        await until_reserved(connection)
        monkeypatch.setattr(reserve.Reserve, "_check", lambda _: asyncio.sleep(0))
        await connection.jetstream.delete_stream("spanloom_reserve-west")
        await fill_store(connection)
        cancel = asyncio.create_task(gateway.call("DELETE", f"/v1/jobs/{job}"))
        await until_trouble(gateway, "cannot_write")
        assert "used up" in (await gateway.call("GET", "/readyz"))[1]["detail"]
        await connection.jetstream.delete_stream("hog")
        await until_state(gateway, job, "cancelled")
        await cancel


@pytest.mark.parametrize("small_server", ["server"], indirect=True)
async def test_a_gateway_that_stops_while_it_tries_a_full_store_leaves_the_room_free(
    small_server, monkeypatch
):
    fill, is_trying = reserve.Reserve._fill, asyncio.Event()

    async def stalled(self, *arguments):
        await fill(self, *arguments)
        if self.is_released:
            is_trying.set()
            await asyncio.Event().wait()

    async with connected(small_server.url) as connection:
        async with RunningGateway(small_server.url) as gateway:
            await until_reserved(connection)
            await fill_store(connection)
            await until_trouble(gateway, "log_full")
            monkeypatch.setattr(reserve.Reserve, "_fill", stalled)
            await connection.jetstream.delete_stream("hog")
            await asyncio.wait_for(is_trying.wait(), PATIENCE_S)
        with pytest.raises(nats.js.errors.NotFoundError):
            await connection.jetstream.stream_info("spanloom_reserve-west")


async def test_a_region_with_an_archive_outlives_its_store_and_keeps_its_history(small_server, tmp_path):
    gateway = RunningGateway(small_server.url)
    gateway.settings["retention"] = Retention(tmp_path / "archive")
    async with gateway, ScriptedEdge(small_server.url) as edge:
        for index in range(100):  # 20 MB, in far too few events for a snapshot to be due

            async def is_stored():
                with contextlib.suppress(nats.js.errors.APIError):
                    return await edge.publish(b"x" * 200_000)

            await eventually(is_stored)
            if index % 10 == 0:
                await eventually(lambda: submit_if_ready(gateway))
        await gateway.until_status("/readyz", 200)
        assert verify(await gateway.export()).sequence > 110


async def submit_if_ready(gateway):
    return (await gateway.call("POST", "/v1/jobs", {"name": "j", "gpus": 1}))[0] == 201


def test_a_data_folder_on_a_full_disk_takes_the_same_region_and_refuses_another(small_disk, user):
    region = load_region(user.home / user.write("region.json", up.TWO_HALLS))
    data = DataFolder(small_disk)
    data.offer(region)
    data.mark_accepted(region)
    fill_disk(small_disk)

    data.offer(region)
    data.mark_accepted(region)
    with pytest.raises(CommandError, match=r"offered-region\.json cannot be written: No space left"):
        data.offer(Region(region.config, {}))
    assert data.offered_region() == data.last_region() == region


def test_up_on_a_full_disk_stops_a_cancelled_jobs_workers_and_then_recovers(small_disk, user):
    first = user.up(user.write("region.json", up.TWO_HALLS), "--data", small_disk / "data")
    pid = user.home / "pid"
    user.submit(name="held", gpus=8, command=["sh", "-c", f"echo $$ > {pid}; exec sleep 600"])
    user.wait_for("held", "running")
    worker = psutil.Process(int(up.eventually(lambda: pid.exists() and pid.read_text())))
    fill_disk(small_disk)
    up.eventually(lambda: "Not ready: NATS's store, or the disk" in user.run("status").stdout)

    user.run("cancel", "held")
    up.eventually(lambda: up.is_gone(worker))
    up.eventually(lambda: {hall["pools"][0]["free_gpus"] for hall in user.json("status")["clusters"]} == {16})

    first.terminate()
    first.wait()
    user.up("--data", small_disk / "data")  # NATS must not keep to the little that is free now
    (small_disk / "hog").unlink()
    up.eventually(lambda: user.json("status")["trouble"] is None)
    user.submit(name="next", gpus=8, command=["true"])
    user.wait_for("next", "succeeded")
    (user.home / "log").write_text(user.run("audit", "export").stdout)
    user.run("audit", "verify", "log")
