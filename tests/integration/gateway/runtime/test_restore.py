"""`spanloom restore`, with real processes and real workers."""

import asyncio
import contextlib
import os
import shlex
import shutil

import msgspec
import psutil
import pytest

from spanloom_gateway.fold.archive import Archive
from spanloom_gateway.runtime.log.live import Retention
from spanloom_schemas.log.chain import ORIGIN
from spanloom_schemas.wire.assignments import Heartbeat
from tests.support.deployment import TOKEN
from tests.support.log_builder import SUBJECTS, LogBuilder, submitted
from tests.support.nats import free_port
from tests.support.nats_cluster import NatsCluster
from tests.support.running_gateway import RunningGateway, ScriptedEdge
from tests.support.up import TWO_HALLS, eventually, is_gone


@pytest.fixture(autouse=True)
def code_under_test(user):
    user.env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")


def until_archived(user, folder):
    head = user.json("audit", "head")["sequence"]
    eventually(lambda: Archive(folder).head().sequence >= head)


class Deployed:
    """A gateway that archives, and an edge for each hall."""

    def __init__(self, user, nats_url):
        self.user, self.port = user, free_port()
        user.write("region.json", TWO_HALLS)
        (user.home / "token").write_text("the-admins-test-token")
        user.env |= {
            "SPANLOOM_NATS_URL": nats_url,
            "SPANLOOM_URL": f"http://127.0.0.1:{self.port}",
            "SPANLOOM_TOKEN": "the-admins-test-token",
        }
        self.start_gateway("archive")
        for hall in "ab":
            user.start("edge", "region.json", "--cluster", hall, "--data", hall)

    def start_gateway(self, archive):
        options = ("--token-file", "token", "--port", self.port, "--archive", archive)
        self.gateway = self.user.start("gateway", "region.json", *options)
        eventually(lambda: self.user.start("jobs").wait() == 0)

    def run(self, name):
        """Gives its one worker."""
        path = self.user.home / f"{name}.pid"
        self.user.submit(name=name, gpus=8, command=["sh", "-c", f"echo $$ >> {path}; exec sleep 600"])
        self.user.wait_for(name, "running")
        return psutil.Process(int(eventually(lambda: path.exists() and path.read_text())))


def test_a_stale_archive_restores_a_region_and_stops_no_job(user, nats_server):
    region = Deployed(user, nats_server.url)
    known = region.run("known")
    until_archived(user, user.home / "archive")
    shutil.copytree(user.home / "archive", user.home / "stale")
    unknown = region.run("unknown")
    assert "delete it with `nats stream rm`" in user.run("restore", "stale", status=1).stderr

    region.gateway.kill()
    nats_server.kill()
    shutil.rmtree(nats_server.folder)
    nats_server.start()
    restored = user.json("restore", "stale")
    assert (restored["running_jobs"], restored["incarnation"] > 1) == (1, True)
    region.start_gateway("stale")

    user.submit(name="new", gpus=16, command=["true"])
    user.wait_for("new", "succeeded")
    jobs = {job["name"]: (job["state"], len(job["runs"])) for job in user.json("jobs")["jobs"]}
    assert jobs == {"known": ("running", 1), "new": ("succeeded", 1)}
    assert not is_gone(known)
    user.run("cancel", "known")
    eventually(lambda: is_gone(known))
    assert not is_gone(unknown)
    until_archived(user, user.home / "stale")
    user.run("audit", "verify", "stale")
    assert "restored" in user.run("audit", "job", "stale", "known").stdout


def test_up_archives_by_default_and_its_folder_can_be_restored(user):
    up = user.up(user.write("region.json", TWO_HALLS), "--data", "data")
    user.submit(name="kept", gpus=8, command=["true"])
    user.wait_for("kept", "succeeded")
    until_archived(user, user.home / "data/archive")
    up.terminate()
    up.wait()
    shutil.rmtree(user.home / "data/nats")
    assert "spanloom restore" in user.run("up", "--data", "data", "--port", free_port(), status=1).stderr
    assert "Restored region small" in user.run("restore", "--data", "data").stdout
    user.up("--data", "data")
    user.wait_for("kept", "succeeded")
    user.submit(name="next", gpus=8, command=["true"])
    user.wait_for("next", "succeeded")


def test_a_folder_with_an_older_store_is_restored_by_the_command_that_up_advises(user):
    def run(name):
        up = user.up(user.write("region.json", TWO_HALLS), "--data", "data")
        user.submit(name=name, gpus=8, command=["true"])
        user.wait_for(name, "succeeded")
        until_archived(user, user.home / "data/archive")
        names = {job["name"] for job in user.json("jobs")["jobs"]}
        up.terminate()
        up.wait()
        return names

    run("early")
    shutil.copytree(user.home / "data/nats", user.home / "older")
    run("late")
    assert "nats away" in user.run("restore", "--data", "data", status=1).stderr  # it is not behind
    shutil.rmtree(user.home / "data/nats")
    (user.home / "older").rename(user.home / "data/nats")
    advice = user.run("up", "--data", "data", "--port", free_port(), status=1).stderr
    user.run(*shlex.split(advice.rpartition("run: spanloom ")[2]))
    assert run("next") == {"early", "late", "next"}


def test_a_gateway_archives_by_default(user, nats_server):
    (user.home / "token").write_text(TOKEN)
    options = ("--token-file", "token", "--port", free_port(), "--nats-url", nats_server.url)
    user.start("gateway", user.write("region.json", TWO_HALLS), *options)
    eventually(lambda: Archive(user.home / ".local/state/spanloom/gateways/small/archive").head().sequence)


async def test_a_stream_is_restored_on_three_servers_and_outlives_its_leader(user, tmp_path):
    log, cluster = LogBuilder(), NatsCluster(tmp_path / "cluster")
    log.decide(submitted("kept"))
    Archive(tmp_path / "archive").append(ORIGIN, log.entries)
    try:
        await asyncio.to_thread(cluster.start)
        options = ("--nats-url", cluster.servers["n0"].url, "--replicas", 3)
        await asyncio.to_thread(user.run, "restore", "archive", *options)
        leader = await asyncio.to_thread(cluster.stream_leader, SUBJECTS.stream)
        leader.kill()
        await asyncio.to_thread(eventually, lambda: cluster.stream_leader(SUBJECTS.stream) is not leader)
        survivor = await asyncio.to_thread(cluster.stream_leader, SUBJECTS.stream)
        gateway = RunningGateway(survivor.url, replicas=3)
        gateway.settings["retention"] = Retention(tmp_path / "archive")
        async with gateway:
            await gateway.submit("next")
            assert [job["name"] for job in (await gateway.get("/v1/jobs"))["jobs"]] == ["kept", "next"]
    finally:
        cluster.kill()


def test_restore_says_what_it_lacks(user):
    assert "--nats-url" in user.run("restore", "folder", status=2).stderr
    assert "not an archive folder" in user.run("restore", "--data", "absent", status=2).stderr


async def test_an_edge_whose_version_is_of_another_incarnation_is_sent_the_whole_state(nats_server):
    async with RunningGateway(nats_server.url), ScriptedEdge(nats_server.url) as edge:
        await edge.beat()
        first = await edge.assigned(lambda _: True)
        with contextlib.suppress(TimeoutError):  # the one that every new leader sends may come too
            await asyncio.wait_for(edge.assigned(lambda _: False), 0.5)
        heartbeat = msgspec.json.encode(Heartbeat("s", first.version, 0, incarnation=2))
        await edge.client.publish(SUBJECTS.heartbeats("a"), heartbeat)
        assert await edge.assigned(lambda _: True) == first
