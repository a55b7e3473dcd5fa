"""The monitor against real sockets, commands and files."""

import asyncio
import contextlib
import json
import os
import sys
import time

import msgspec
import nats
import psutil
import pytest

from spanloom_edge.monitor.monitor import Monitor
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.spec.hardware import ClusterHardware, SpineLink
from spanloom_schemas.spec.telemetry import Telemetry
from spanloom_schemas.wire.monitor import LoggedHealth, MonitorReply, MonitorRequest
from spanloom_schemas.wire.subjects import Subjects, monitor_subject
from tests.support.documents import parse_document
from tests.support.health import DBE, Exporter, answer, dcgm, inventory, ports, xid_line
from tests.support.nats import NatsServer, free_port
from tests.support.running_gateway import eventually
from tests.support.up import is_gone

SUBJECTS = Subjects("west")
BUILT = SpineLink("b", 800, 50)
BROKEN = dcgm("n0", {1: {DBE: 1}})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = NatsServer(tmp_path_factory.mktemp("nats"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def exporter():
    with Exporter(dcgm("n0")) as exporter:
        yield exporter


class Watched:
    def __init__(self, client, telemetry):
        self.client, self.events = client, []
        hardware = ClusterHardware(inventory(2), (BUILT,), parse_document(json.dumps(telemetry), Telemetry))
        self.monitor = Monitor("a", lambda: hardware, self.events.extend)

    @property
    def verdicts(self):
        return [(each.node, each.gpu, each.health) for each in self.events if isinstance(each, HealthChanged)]

    async def ask(self, verdicts=(), reserved_gbps=0):
        request = MonitorRequest(
            LoggedHealth(list(verdicts), list(self.monitor.links()), {"b": reserved_gbps})
        )
        reply = await self.client.request(monitor_subject(SUBJECTS, "a"), msgspec.json.encode(request), 30)
        return msgspec.json.decode(reply.data, type=MonitorReply)

    async def until(self, holds, **logged):
        async def answered():
            reply = await self.ask(**logged)
            return holds(reply) and reply

        return await eventually(answered)


@pytest.fixture
async def watch(server):
    client, tasks = await nats.connect(server.url), []
    requests = await client.subscribe(monitor_subject(SUBJECTS, "a"))

    def start(*sources, **telemetry):
        defaults = {"sources": sources, "every_s": 0.05, "rules": {"recover_s": 0}}
        watched = Watched(client, defaults | telemetry)
        tasks.extend(
            map(asyncio.create_task, (watched.monitor.run(), watched.monitor.serve(client, requests)))
        )
        return watched

    yield start
    assert [task for task in tasks if task.done()] == []
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await client.close()


HEALTHY = dcgm("n0").encode()
BAD_SCRAPES = {
    "cut on the wire": ("malformed", lambda handler: answer(handler, HEALTHY, missing_bytes=9)),
    "cut by the exporter": ("malformed", lambda handler: answer(handler, HEALTHY[:-2])),
    "damaged": ("malformed", lambda handler: answer(handler, HEALTHY + DBE.encode() + b'{gpu="\n')),
    "slow": ("slow", lambda handler: (time.sleep(1.5), answer(handler, HEALTHY))),
    "huge": ("huge", lambda handler: answer(handler, HEALTHY + b"#\n" * 2**20)),
    "NaN": ("empty", lambda handler: answer(handler, DBE.encode() + b'{gpu="1",Hostname="n0"} NaN\n')),
    "blank": ("empty", lambda handler: answer(handler, b"")),
    "another node's": ("empty", lambda handler: answer(handler, dcgm("elsewhere").encode())),
    "an error": ("unreachable", lambda handler: answer(handler, HEALTHY, status=503)),
}


@pytest.mark.parametrize("name", BAD_SCRAPES)
async def test_a_bad_scrape_changes_no_verdict_and_is_counted(watch, exporter, name):
    kind, misbehave = BAD_SCRAPES[name]
    exporter.text = BROKEN
    watched = watch({"url": exporter.url}, timeout_s=1 if kind == "slow" else 30, most_mib=1)
    await watched.until(lambda _: watched.verdicts)
    exporter.misbehave = misbehave
    reply = await watched.until(lambda reply: reply.sources[0].failures.get(kind))
    assert (reply.sources[0].failing, watched.verdicts) == (1, [("n0", 1, "faulty")])
    exporter.text, exporter.misbehave = dcgm("n0"), None
    await watched.until(lambda reply: not reply.sources[0].failing)
    assert watched.verdicts == [("n0", 1, "faulty"), ("n0", 1, "healthy")]


async def test_a_node_without_readings_is_unknown_and_nothing_is_logged(watch, tmp_path):
    (tmp_path / "n0.prom").write_text(dcgm("a-pod-name"))
    (tmp_path / "n1.prom").write_text(BROKEN)
    os.utime(tmp_path / "n1.prom", (0, 0))
    watched = watch({"file": f"{tmp_path}/{{node}}.prom"})
    reply = await watched.until(lambda reply: reply.sources[0].reads >= 4)
    assert [(each.node, each.gpu, each.health) for each in reply.devices] == [("n1", None, "unknown")]
    assert "n1.prom has not been written" in reply.sources[0].last_error
    assert watched.events == []


async def test_a_quiet_kernel_log_does_not_hide_a_dead_exporter(watch, tmp_path):
    missing = {"file": f"{tmp_path}/n0.prom", "nodes": "n0"}
    watched = watch(missing, {"command": ["echo", "{node}"], "format": "kernel"})
    reply = await watched.until(lambda reply: reply.sources[1].reads >= 2)
    assert [(each.node, each.gpu, each.health) for each in reply.devices] == [("n0", None, "unknown")]


async def test_a_kernel_line_is_tied_to_its_gpu_by_another_sources_address(watch, exporter, tmp_path):
    (log := tmp_path / "kern.log").write_text(xid_line("a2", 31))
    watched = watch({"url": exporter.url}, {"command": ["cat", str(log)], "format": "kernel", "nodes": "n0"})
    await watched.until(lambda reply: all(source.reads for source in reply.sources))
    log.write_text(xid_line("a2", 79) + xid_line("a2", 31))
    await watched.until(lambda _: watched.verdicts)
    assert watched.verdicts == [("n0", 2, "faulty")]


@pytest.mark.parametrize(
    ("script", "kind"), [("sleep 60", "slow"), ("exec yes", "huge"), ("exit 3", "unreachable")]
)
async def test_a_command_that_misbehaves_is_ended_and_counted(watch, tmp_path, script, kind):
    command = ["sh", "-c", f"echo $$ > {tmp_path}/pid; {script}"]
    watched = watch({"command": command}, every_s=60, timeout_s=1 if kind == "slow" else 30, most_mib=1)
    reply = await watched.until(lambda reply: reply.sources[0].reads)
    assert reply.sources[0].failures == {kind: 1}
    with contextlib.suppress(psutil.NoSuchProcess):
        assert is_gone(psutil.Process(int((tmp_path / "pid").read_text())))


async def test_nvidia_smi_is_run_for_each_node(watch):
    failed = "<remapped_rows><remapped_row_failure>%s</remapped_row_failure></remapped_rows>"
    xml = f"<nvidia_smi_log><gpu>{failed}</gpu></nvidia_smi_log>"
    script = f"print('{xml}' % ('Yes' if '{{node}}' == 'n1' else 'No'))"
    watched = watch({"command": [sys.executable, "-Sc", script], "format": "nvidia-smi"}, every_s=60)
    await watched.until(lambda reply: reply.sources[0].reads == 2)
    assert watched.verdicts == [("n1", 0, "faulty")]


def nvidia_smi(*unwell):
    gpus = (
        f'<gpu id="00000000:A{gpu}:00.0"><uuid>GPU-{gpu}</uuid><remapped_rows><remapped_row_failure>'
        f"{'Yes' if gpu in unwell else 'No'}</remapped_row_failure></remapped_rows></gpu>"
        for gpu in range(4)
    )
    return f"<nvidia_smi_log>{''.join(gpus)}</nvidia_smi_log>\n"


LOST = "Unable to determine the device handle for GPU"


@pytest.mark.parametrize(
    ("output", "status", "faulty"),
    [
        (f"{LOST} 0000:A2:00.0: GPU is lost.  Reboot the system to recover this GPU", 15, [2]),
        (f"{LOST}0000:A1:00.0: Unknown Error", 255, [1]),
        (f"{LOST}3: 0000:A3:00.0: Unknown Error", 15, [3]),
        (f"{LOST}2: Unknown Error", 15, [2]),
        (f"{LOST} 0000:FF:00.0: GPU is lost", 15, [None]),
        ("", 15, [None]),
        (nvidia_smi(1) + "WARNING: infoROM is corrupted at gpu 0000:A0:00.0", 14, [1]),
        ("", 255, []),
        ("NVIDIA-SMI has failed", 9, []),
    ],
)
async def test_nvidia_smi_is_believed_although_it_fails(watch, tmp_path, output, status, faulty):
    def answer_with(text, code):
        (tmp_path / "next").write_text(f"echo '{text}'; exit {code}")
        (tmp_path / "next").rename(tmp_path / "tool")

    answer_with(nvidia_smi(), 0)
    watched = watch({"command": ["sh", f"{tmp_path}/tool"], "format": "nvidia-smi", "nodes": "n0"})
    await watched.until(lambda reply: reply.sources[0].reads)
    answer_with(output, status)
    reply = await watched.until(lambda reply: watched.verdicts or reply.sources[0].failures)
    assert watched.verdicts == [("n0", gpu, "faulty") for gpu in faulty]
    assert list(reply.sources[0].failures) == ([] if faulty else ["unreachable"])
    answer_with(nvidia_smi(), 0)
    await watched.until(lambda _: len(watched.verdicts) == 2 * len(faulty))


async def test_readings_are_matched_by_address_and_those_of_no_node_are_counted(watch, exporter):
    by_address = BROKEN.replace('Hostname="n0"', 'instance="[fd00::2]:9400"')
    exporter.text = dcgm("n0") + by_address + ports("10.9.9.9:9100", mlx5_0=4, mlx5_1=4)
    watched = watch({"url": exporter.url})
    watched.monitor.note_identities({"n1": ("10.0.0.2", "fd00::2")}, {})
    (source,) = (await watched.until(lambda reply: reply.sources[0].reads)).sources
    assert (watched.verdicts, source.unmatched, source.first_unmatched) == (
        [("n1", 1, "faulty")],
        2,
        "10.9.9.9:9100",
    )


async def test_a_restarted_edge_clears_what_was_repaired_meanwhile(watch, exporter):
    watched = watch({"url": exporter.url})
    logged = [HealthChanged("a", "n0", "faulty", 1, ("uncorrected_errors: 1",), 5)]
    await watched.until(lambda _: watched.verdicts, verdicts=logged)
    assert watched.verdicts == [("n0", 1, "healthy")]


async def test_node_conditions_need_no_telemetry_section():
    events, hardware = [], ClusterHardware(inventory(2))
    monitor = Monitor("a", lambda: hardware, events.extend)
    for status in ("True", "Unknown", "True"):
        monitor.note_conditions("n1", [{"type": "Ready", "status": status}])
    assert [(each.health, each.reasons) for each in events] == [
        ("down", ("conditions: Ready=Unknown",)),
        ("healthy", ()),
    ]


async def test_our_reservations_are_not_outside_load(watch, exporter, tmp_path):
    (token := tmp_path / "token").write_text("word\n")
    exporter.text = json.dumps({"data": {"resultType": "scalar", "result": [1, "500"]}})
    prometheus = {"url": exporter.url, "token_file": str(token)}
    watched = watch(prometheus=prometheus, links={"b": {"load_gbps": "load"}})
    assert watched.monitor.links()[0].stale
    await watched.until(lambda _: watched.monitor.links()[0].outside_gbps, reserved_gbps=300)
    assert watched.events[-1].links == (SpineLink("b", 800, 50, outside_gbps=200),)
    path, headers = exporter.requests[0]
    assert (path, headers["Authorization"]) == ("/api/v1/query?query=load", "Bearer word")


async def test_a_link_is_stale_until_the_probe_is_answered(watch):
    address = f"127.0.0.1:{free_port()}"
    watched = watch(links={"b": {"probe": address}}, timeout_s=0.5)
    reply = await watched.until(lambda reply: reply.sources[0].failing)
    assert "no answer" in reply.sources[0].last_error
    assert watched.monitor.links()[0].stale
    peer = ClusterHardware(inventory(1), telemetry=Telemetry(probe_listen=address))
    answering = asyncio.create_task(Monitor("b", lambda: peer, print).run())
    await watched.until(lambda _: not watched.monitor.links()[0].stale)
    answering.cancel()
    await asyncio.wait([answering])


async def test_a_misspelt_peer_is_shown(watch):
    reply = await watch(links={"bb": {"outside_gbps": 5}}).until(lambda reply: reply.sources[0].reads)
    assert reply.sources[0].last_error == "unknown link to 'bb'; the nearest is 'b'"
