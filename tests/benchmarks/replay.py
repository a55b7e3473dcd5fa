"""The log's three measures: replay, the time to start, and memory over many finished jobs."""

import asyncio
import itertools
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import nats
import psutil

from spanloom_gateway.fold.fold import Fold, encode_snapshot
from spanloom_gateway.runtime.log.live import Retention
from spanloom_gateway.runtime.log.snapshot_store import load_snapshot
from spanloom_gateway.runtime.log.stream import stream_config
from spanloom_gateway.runtime.process.garbage import short_gc_pauses
from spanloom_schemas.log.chain import Chain
from spanloom_schemas.log.decisions import (
    GangCommitted,
    GangPlaced,
    GangReleased,
    JobCancelled,
    JobSubmitted,
    JobSucceeded,
    LogOpened,
    RegionConfigured,
)
from spanloom_schemas.log.gang import AttemptId, Devices, PlacedPart, Placement
from spanloom_schemas.log.observations import PartEnded, PartHeld, PartStarted
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.log.records import Body, Entry, encode_record, make_record
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.region import RegionConfig
from tests.benchmarks.figures import Figure, cpu_s
from tests.support.connected import connected
from tests.support.log_builder import SUBJECTS, batch, inventory_report
from tests.support.nats import NatsServer, free_port
from tests.support.running_gateway import eventually

NODES = 1024
EVENTS_PER_JOB = 8
RETENTION = Retention()

_REPLAYED_EVENTS = 100_000
_LEVEL = 1.1


class Traffic:
    """Writes the entries that a gateway and an edge would, for one-node jobs that have a command."""

    def __init__(self):
        self._chain, self._numbers, self._now_s = Chain(), itertools.count(), time.time()

    def opening(self):
        config = RegionConfigured(self._now_s, "operator", RegionConfig("west", ("a",)))
        return [
            self._decide([LogOpened(self._now_s, "log", 1, FORMAT_VERSION), config]),
            self._observe([inventory_report("a", NODES)]),
        ]

    def run(self, together, cancelled=0):
        """Jobs that go from submission to success in step, and more that are cancelled as they wait."""
        at_s, numbers = self._now_s, list(itertools.islice(self._numbers, together + cancelled))
        ids = [f"{number:012x}" for number in numbers]
        attempts = [AttemptId(job, 1, 1) for job in ids[:together]]
        spec = JobSpec("train", 8, command=("python", "train.py"))
        placed = [
            GangPlaced(at_s, attempt, _on_node(number % NODES), at_s + 30)
            for attempt, number in zip(attempts, numbers, strict=False)
        ]
        ends = [(GangReleased(at_s, each, "finished"), JobSucceeded(at_s, each.job)) for each in attempts]
        return [
            self._decide([JobSubmitted(at_s, "admin", job, spec, "default", request_key=job) for job in ids]),
            self._decide(placed + [JobCancelled(at_s, "admin", job) for job in ids[together:]]),
            self._observe([PartHeld("a", each) for each in attempts]),
            self._decide([GangCommitted(at_s, each, at_s + 60) for each in attempts]),
            self._observe([PartStarted("a", each) for each in attempts]),
            self._observe([PartEnded("a", each, "finished") for each in attempts]),
            self._decide([event for pair in ends for event in pair]),
        ]

    def events(self, count, together):
        for _ in range(count // EVENTS_PER_JOB // together):
            yield from self.run(together)

    def _decide(self, events):
        self._now_s += 0.01
        record = make_record(Body(FORMAT_VERSION, 1, 1, self._chain.sequence, events), self._chain.head.hash)
        return self._add(SUBJECTS.decisions, encode_record(record))

    def _observe(self, events):
        return self._add(SUBJECTS.observations("a"), batch(*events, counter=self._chain.sequence))

    def _add(self, subject, data):
        entry = Entry(self._chain.sequence + 1, subject, data)
        self._chain.extend(entry)
        return entry


def _on_node(index):
    return Placement("H100", [Devices(tuple(range(8)))], [PlacedPart("a", [0], [f"a{index}"], [0])])


def measure_speed():
    """Hashing, decoding and applying, in CPU time, with the garbage collector set as a gateway sets it."""
    for together, case in ((1, "one job"), (20, "twenty jobs")):
        traffic, fold = Traffic(), Fold(RETENTION.max_finished_jobs)
        entries = [*traffic.opening(), *traffic.events(_REPLAYED_EVENTS, together)]
        with short_gc_pauses():
            began_s = time.process_time()
            for entry in entries:
                fold.apply(entry)
            rate = fold.events / (time.process_time() - began_s)
        yield Figure(f"Replay, {case} to a record", rate, "events/s", ("at least", 50_000))
    took_s = cpu_s(lambda: encode_snapshot(fold.save()))
    yield Figure("Encoding a snapshot, for each job", 1e6 * took_s / len(fold.state.jobs), "µs")


def measure_memory():
    """Resident memory of a fold. One job in ten runs, and the others are cancelled."""
    traffic, fold, sizes_mb = Traffic(), Fold(RETENTION.max_finished_jobs), []
    for entry in traffic.opening():
        fold.apply(entry)
    for _ in range(10):
        for _ in range(1000):
            for entry in traffic.run(10, cancelled=90):
                fold.apply(entry)
            fold.state.attempts.changed.clear()  # as a gateway's assigner does
        sizes_mb.append(psutil.Process().memory_info().rss / 1e6)
    yield Figure("Memory after 100,000 finished jobs", sizes_mb[0], "MB")
    yield Figure("  and at most, up to a million", max(sizes_mb), "MB", ("at most", _LEVEL * sizes_mb[0]))


def measure_start():
    """From a gateway's launch until it is ready: with no snapshot, then with one and a full tail."""
    with tempfile.TemporaryDirectory() as name:
        folder, traffic = Path(name), Traffic()
        server = NatsServer(folder / "nats")
        server.start()
        try:
            asyncio.run(_publish(server.url, [*traffic.opening(), *traffic.events(1_000_000, 100)]))
            yield Figure("Ready after a million events, with no snapshot", _start_s(server.url, folder), "s")
            # The gateway has written since, so only an edge's entries can follow without its hashes.
            ghost = PartEnded("a", AttemptId("gone", 1, 1), "stopped")
            tail = [
                batch(*[ghost] * 10, session="tail", counter=n) for n in range(RETENTION.snapshot_every // 10)
            ]
            asyncio.run(_publish(server.url, [Entry(0, SUBJECTS.observations("a"), data) for data in tail]))
            yield Figure("  from a snapshot and a tail", _start_s(server.url, folder), "s", ("under", 5))
        finally:
            server.stop()


async def _publish(url, entries):
    async with await nats.connect(url) as client:
        await client.jetstream().add_stream(stream_config(SUBJECTS, 1))
        for entry in entries:
            await client.jetstream(timeout=60).publish(entry.subject, entry.data)


async def _await_snapshot(url):
    async with connected(url) as connection:
        await eventually(lambda: load_snapshot(connection, SUBJECTS))


def _start_s(nats_url, folder):
    (folder / "token").write_text("the-benchmarks-token")
    (folder / "region.json").write_text(json.dumps({"region": "west", "clusters": [{"name": "a"}]}))
    port = free_port()
    options = ["--nats-url", nats_url, "--token-file", "token", "--port", str(port), "--archive", "archive"]
    began_s = time.monotonic()
    command = [sys.executable, "-m", "spanloom", "gateway", "region.json", *options]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as gateway:
        try:
            while not _is_ready(port):
                assert gateway.poll() is None, "the gateway stopped"
                time.sleep(0.05)
            took_s = time.monotonic() - began_s
            asyncio.run(_await_snapshot(nats_url))
            return took_s
        finally:
            gateway.terminate()


def _is_ready(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz", timeout=60):
            return True
    except OSError:
        return False
