"""What an edge's NATS account can and cannot reach, as `enrol` and as the chart make it."""

import asyncio
import contextlib
import json
import subprocess

import nats
import pytest
from click.testing import CliRunner

from spanloom.cli import main
from spanloom_edge.runtime.connection import stay_connected
from spanloom_schemas.spec.webhooks import Webhook
from spanloom_schemas.wire.subjects import Subjects, beacons_subject, leader_subject, monitor_subject
from tests.support import running_gateway, web
from tests.support.certificates import certificate
from tests.support.charts import DEPLOY, nats_server_of, render, secret_text
from tests.support.nats import free_port, nats_binary
from tests.support.up import TWO_HALLS, eventually

SUBJECTS = Subjects("small")
CHART = "spanloom-gateway"


def enrol(folder, cluster, server, *options, status=0):
    (folder / "region.json").write_text(json.dumps(TWO_HALLS))
    arguments = ["enrol", str(folder / "region.json"), cluster, "--server", server, "--out", str(folder)]
    result = CliRunner().invoke(main, [*arguments, *options], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def url_of(folder, who):
    return (folder / ("gateway.url" if who == "gateway" else f"clusters/{who}/url")).read_text()


@contextlib.contextmanager
def serving(folder, config, port, variables=None):
    config = config.replace("0.0.0.0:4222", f"127.0.0.1:{port}")
    assert "0.0.0.0" not in config
    (folder / "nats.conf").write_text(config)
    (log := folder / "nats.log").write_text("")
    command = [nats_binary(), "--config", "nats.conf", "--log", log]
    with subprocess.Popen(command, cwd=folder, env=variables) as server:
        try:
            eventually(lambda: "Server is ready" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield
        finally:
            server.terminate()


@pytest.fixture(params=["enrol", "chart"])
def urls(request, tmp_path, monkeypatch):
    """Of a server with TLS, by who they are for. The chart is given the passwords that `enrol` issues."""
    port = free_port()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate(tmp_path)))
    for cluster in "ab":
        enrol(tmp_path, cluster, f"tls://127.0.0.1:{port}")
    found = {who: url_of(tmp_path, who) for who in ("gateway", "a", "b")}
    config, variables = (DEPLOY / "nats/networked.conf").read_text(), None
    if request.param == "chart":
        values = {"region": TWO_HALLS, "nats": {"replicas": 1, "tls": {"secret": "tls"}}}
        issued = (f"--values={tmp_path}/clusters/{cluster}/gateway-values.json" for cluster in "ab")
        objects = render(CHART, values, *issued)
        secret = objects["Secret", f"{CHART}-credentials"]
        found["gateway"] = f"tls://gateway:{secret_text(secret, 'gateway')}@127.0.0.1:{port}"
        config, variables = nats_server_of(objects)
        config = config.replace("/etc/nats-tls/", "")
        config = config.replace("http: 0.0.0.0:8222", "").replace("store_dir: /data", "store_dir: data")
    with serving(tmp_path, config, port, variables):
        yield found


async def settle(*clients):
    """Twice, since the ping of nats-py's flush can overtake what is still in its buffer."""
    for client in clients:
        await client.flush()
        await client.flush()


async def heard(subscription, *clients):
    """All that has reached it, once the server has dealt with what these clients have sent."""
    await settle(*clients)
    return [await subscription.next_msg() for _ in range(subscription.pending_msgs)]


async def test_an_edge_is_heard_only_on_its_own_subjects_and_hears_only_its_own(urls):
    def of(cluster):
        to_edge = [SUBJECTS.assignments(cluster), SUBJECTS.worker_logs(cluster), SUBJECTS.sessions(cluster)]
        from_edge = [
            SUBJECTS.observations(cluster),
            SUBJECTS.heartbeats(cluster),
            SUBJECTS.submissions(cluster),
        ]
        return [*from_edge, *to_edge, monitor_subject(SUBJECTS, cluster)]

    everything = [
        *of("a"),
        *of("b"),
        SUBJECTS.decisions,
        beacons_subject(SUBJECTS),
        leader_subject(SUBJECTS, 1),
    ]
    everything += ["_INBOX.of.a.gateway", "$KV.bucket.key", "$O.bucket.C.chunk"]
    async with (
        await nats.connect(urls["gateway"], no_echo=True) as gateway,
        await nats.connect(urls["a"], no_echo=True) as a,
        await nats.connect(urls["b"], no_echo=True) as b,
    ):
        at_gateway, at_a, at_b = [await client.subscribe(">") for client in (gateway, a, b)]
        await settle(gateway, a, b)
        for subject in everything:
            await a.publish(subject, b"from a")
        assert [message.subject for message in await heard(at_gateway, a, gateway)] == of("a")[:3]
        assert await heard(at_b, b) == []
        for subject in everything:
            await gateway.publish(subject, b"from the gateway")
        assert [message.subject for message in await heard(at_a, gateway, a)] == of("a")[3:]


async def test_an_edge_cannot_read_the_log_or_have_a_reply_stored_in_it(urls):
    async with await nats.connect(urls["gateway"]) as gateway, await nats.connect(urls["a"]) as a:
        log = gateway.jetstream(timeout=30)
        await log.add_stream(name=SUBJECTS.stream, subjects=[SUBJECTS.log])

        async def answer(message):
            await message.respond(b"heard")

        async def stored():
            info = await log.stream_info(SUBJECTS.stream, subjects_filter=">")
            return info.state.subjects

        await gateway.subscribe(SUBJECTS.heartbeats("*"), cb=answer)
        await settle(gateway)
        for reply in (SUBJECTS.decisions, SUBJECTS.observations("b")):
            await a.publish(SUBJECTS.observations("a"), b"{}", reply=reply)
            await a.publish(SUBJECTS.heartbeats("a"), b"{}", reply=reply)
        assert (await a.request(SUBJECTS.heartbeats("a"), b"{}", timeout=30)).data == b"heard"
        await a.jetstream(timeout=30).publish(SUBJECTS.observations("a"), b"{}")
        for verb in ("MSG.GET", "PURGE", "DELETE"):
            with contextlib.suppress(nats.errors.NoRespondersError):
                refusal = await a.request(
                    f"$JS.API.STREAM.{verb}.{SUBJECTS.stream}", b'{"seq":1}', timeout=30
                )
                assert "not enabled" in json.loads(refusal.data)["error"]["description"]
        assert await stored() == {SUBJECTS.observations("a"): 3}

        # From inside the gateway's account the same reply is stored, which is why an edge is kept out of it.
        await gateway.publish(SUBJECTS.heartbeats("a"), b"{}", reply=SUBJECTS.decisions)
        await gateway.request(SUBJECTS.heartbeats("a"), b"{}", timeout=30)
        await log.publish(SUBJECTS.observations("a"), b"{}")
        assert (await stored())[SUBJECTS.decisions] == 1


async def test_the_gateways_account_may_store_a_webhooks_position(urls, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    gateway = running_gateway.RunningGateway(urls["gateway"])

    async def has_delivered():
        return b'{outcome="delivered"} 1.0' in await gateway.get("/metrics")

    with web.serving(lambda _: (200, b"")) as receiver:
        gateway.settings["webhooks"] = (Webhook("default", receiver.url, "whsec_" + "a" * 32),)
        async with gateway, await nats.connect(urls["gateway"]) as client:
            await gateway.call("DELETE", f"/v1/jobs/{await gateway.submit()}")
            await running_gateway.eventually(has_delivered)
            bucket = await client.jetstream(timeout=30).key_value("spanloom_webhooks-west")
            assert (await bucket.status()).values == 1


async def test_an_edge_that_asks_for_tls_does_not_settle_for_plaintext(nats_server, caplog):
    connected = []

    async def duty(client):
        connected.append(client)

    edge = asyncio.create_task(stay_connected(nats_server.url.replace("nats:", "tls:"), "the edge", [duty]))
    await asyncio.to_thread(eventually, lambda: connected or "secure connection" in caplog.text)
    edge.cancel()
    await asyncio.gather(edge, return_exceptions=True)
    assert not connected


def test_a_region_runs_under_tls_and_takes_a_cluster_that_is_enrolled_later(user, tmp_path):
    nats_port, port, trusted = free_port(), free_port(), str(certificate(tmp_path))
    server_url = f"tls://127.0.0.1:{nats_port}"
    (tmp_path / "token").write_text("the-admins-token")

    def start(who, *arguments):
        before = user.env
        user.env = before | {"SPANLOOM_NATS_URL": url_of(tmp_path, who), "SSL_CERT_FILE": trusted}
        process, user.env = user.start(*arguments), before
        return process

    enrol(tmp_path, "a", server_url)
    config = (DEPLOY / "nats/networked.conf").read_text()
    with serving(tmp_path, config, nats_port):
        options = ("--token-file=token", "--tls-cert=tls.crt", "--tls-key=tls.key", f"--port={port}")
        gateway = start("gateway", "gateway", "region.json", *options)
        start("a", "edge", "region.json", "--cluster=a", "--data=a")
        assert any("leading region" in line for line in gateway.stderr)
    enrol(tmp_path, "b", server_url)
    with serving(tmp_path, config, nats_port):
        start("b", "edge", "region.json", "--cluster=b", "--data=b")

        user.env |= {"SPANLOOM_URL": f"https://127.0.0.1:{port}", "SPANLOOM_TOKEN": "the-admins-token"}
        assert "set SPANLOOM_CA_FILE" in user.run("status", status=1).stderr
        user.env["SPANLOOM_CA_FILE"] = trusted
        user.env["SPANLOOM_TOKEN"] = user.run("token", "create", "mia", "--member=default").stdout.strip()
        command = ["sh", "-c", "echo rank $NODE_RANK"]
        job = user.write("job.json", {"name": "wide", "gpus": 32, "command": command})
        user.run("submit", job)
        assert user.wait_for("wide", "succeeded")["submitted_by"] == "mia"
        assert user.run("logs", "wide", "--worker", 3).stdout == "rank 3\n"
        assert user.run("submit", "--interactive", "--gpus=1", "--", "echo", "in").stdout == "in\n"


def test_enrolling_again_keeps_passwords_unless_one_is_rotated(tmp_path):
    def passwords():
        return [url_of(tmp_path, who).split("@")[0] for who in ("gateway", "a", "b")]

    for cluster in "ab":
        enrol(tmp_path, cluster, "tls://nats.example.org:4222")
    first = passwords()
    enrol(tmp_path, "a", "tls://other.example.org:4222")
    assert passwords() == first
    output = enrol(tmp_path, "a", "tls://nats.example.org:4222", "--rotate")
    assert [old == new for old, new in zip(first, passwords(), strict=True)] == [True, False, True]
    accounts = tmp_path / "accounts.conf"
    assert [old[-64:] in accounts.read_text() for old in first] == [True, False, True]
    assert not any(each[-64:] in output for each in passwords())
    assert accounts.stat().st_mode & 0o077 == (tmp_path / "clusters/a/url").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("cluster", "server", "complaint"),
    [
        ("../c", "tls://nats.example.org:4222", "unknown cluster"),
        ("a", "nats://nats.example.org:4222", "in the clear"),
        ("a", "tls://me:mine@nats.example.org:4222", "no credential"),
    ],
)
def test_a_mistaken_enrolment_writes_nothing(tmp_path, cluster, server, complaint):
    assert complaint in enrol(tmp_path, cluster, server, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["region.json"]
