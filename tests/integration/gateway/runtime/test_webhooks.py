"""Real gateways, and receivers on loopback."""

import base64
import contextlib
import hmac
import json
import logging
import threading

import nats
import pytest

from spanloom_gateway.runtime.webhooks import sender
from spanloom_schemas.log.observations import PartEnded, PartHeld, PartStarted, ProgressChanged
from spanloom_schemas.spec.webhooks import Webhook
from tests.support import up
from tests.support.nats import free_port
from tests.support.running_gateway import PATIENCE_S, RunningGateway, ScriptedEdge, eventually
from tests.support.web import serving

SECRET = b"only the two ends know these bytes"
KEY = f"whsec_{base64.b64encode(SECRET).decode()}"
PATH = "/a-secret-path"


@pytest.fixture(autouse=True)
def _quick_and_direct(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_PAUSE_S", 0.01)
    monkeypatch.setenv("no_proxy", "*")


def accept(_):
    return 200, b"ok"


def with_webhooks(nats_server, *urls):
    gateway = RunningGateway(nats_server.url)
    gateway.settings["webhooks"] = tuple(Webhook("default", url + PATH, KEY) for url in urls)
    return gateway


def heard(receiver):
    facts = (json.loads(request.body)["spanloom"] for request in receiver.requests)
    return [(each["name"], each["event"]) for each in facts]


async def submit_and_cancel(gateway, *names):
    for name in names:
        await gateway.call("DELETE", f"/v1/jobs/{await gateway.submit(name)}")


async def until_counted(gateway, outcome, count):
    async def is_counted():
        return f'webhook_messages_total{{outcome="{outcome}"}} {count}.0'.encode() in await gateway.get(
            "/metrics"
        )

    await eventually(is_counted)


async def test_a_jobs_life_arrives_in_order_and_signed(nats_server):
    with serving(accept) as receiver:
        async with with_webhooks(nats_server, receiver.url) as gateway, ScriptedEdge(nats_server.url) as edge:
            await edge.report()
            await gateway.submit()
            attempt = (await edge.assigned()).parts[0].attempt
            await edge.observe(PartHeld("a", attempt))
            await until_counted(gateway, "delivered", 1)
            await edge.observe(PartStarted("a", attempt), ProgressChanged("a", attempt, quiet_s=1800))
            await until_counted(gateway, "delivered", 2)
            await edge.observe(PartEnded("a", attempt, "finished"))
            await until_counted(gateway, "delivered", 3)
    assert heard(receiver) == [("j", "started"), ("j", "stalled"), ("j", "finished")]
    assert json.loads(receiver.requests[1].body)["spanloom"]["reason"]["code"] == "stalled"
    assert len({request.headers["webhook-id"] for request in receiver.requests}) == 3
    for request in receiver.requests:
        signed = f"{request.headers['webhook-id']}.{request.headers['webhook-timestamp']}.".encode()
        digest = hmac.digest(SECRET, signed + request.body, "sha256")
        assert request.headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"


async def test_a_retry_keeps_its_id_and_its_place(nats_server):
    answers = iter([(503, b""), (429, b"", ("Retry-After", "0")), (200, b""), (200, b"")])
    with serving(lambda _: next(answers)) as receiver:
        async with with_webhooks(nats_server, receiver.url) as gateway:
            await submit_and_cancel(gateway, "one", "two")
            await until_counted(gateway, "delivered", 2)
            metrics = await gateway.get("/metrics")
    assert [name for name, _ in heard(receiver)] == ["one", "one", "one", "two"]
    assert len({request.headers["webhook-id"] for request in receiver.requests}) == 2
    assert b"webhook_failures_total 2.0" in metrics
    assert b"webhook_queued 0.0" in metrics


async def test_a_redirect_is_not_followed_and_no_failure_gives_a_secret_away(
    nats_server, caplog, monkeypatch
):
    monkeypatch.setattr(sender, "_EXPIRES_AFTER_S", 2)
    caplog.set_level(logging.DEBUG, "spanloom_gateway")
    with serving(accept) as other, serving(lambda _: (307, b"", ("Location", other.url + PATH))) as receiver:
        async with with_webhooks(nats_server, receiver.url, f"http://127.0.0.1:{free_port()}") as gateway:
            await submit_and_cancel(gateway, "j")
            await until_counted(gateway, "refused", 1)
            await until_counted(gateway, "expired", 1)
            shown = [await gateway.get(path) for path in ("/metrics", "/v1/audit/export", "/v1/region")]
    assert (len(receiver.requests), other.requests) == (1, [])
    assert "webhooks[0], for default, fails: status 307" in caplog.text
    assert caplog.text.count("webhooks[1], for default, fails") == 1
    for secret in (PATH, KEY.removeprefix("whsec_"), receiver.url):
        assert secret not in f"{shown}{caplog.text}"


async def test_a_receiver_that_hangs_holds_up_nothing_and_keeps_only_the_newest(nats_server, monkeypatch):
    monkeypatch.setattr(sender, "_MAX_QUEUED", 2)
    monkeypatch.setattr(sender, "_ANSWER_WITHIN_S", PATIENCE_S)
    released = threading.Event()
    with serving(lambda _: (released.wait(PATIENCE_S), (200, b""))[1]) as slow, serving(accept) as quick:
        async with with_webhooks(nats_server, slow.url, quick.url) as gateway:
            for number in range(1, 7):
                await submit_and_cancel(gateway, f"j{number}")
                await until_counted(gateway, "delivered", number)
            await until_counted(gateway, "overflowed", 3)
            released.set()
            await until_counted(gateway, "delivered", 9)
    assert [name for name, _ in heard(slow)] == ["j1", "j5", "j6"]


async def test_neither_a_follower_nor_a_takeover_nor_a_restart_sends_anything_again(nats_server):
    with serving(accept) as receiver:
        first = await with_webhooks(nats_server, receiver.url).__aenter__()
        async with with_webhooks(nats_server, receiver.url) as second:
            await submit_and_cancel(second, "before")
            await until_counted(first, "delivered", 1)
            await first.__aexit__()
            await submit_and_cancel(second, "after")
            await until_counted(second, "delivered", 1)
        async with with_webhooks(nats_server, receiver.url) as restarted:
            await submit_and_cancel(restarted, "restarted")
            await until_counted(restarted, "delivered", 1)
    assert [name for name, _ in heard(receiver)] == ["before", "after", "restarted"]


@pytest.mark.parametrize("has_follower", [True, False], ids=["failover", "restart"])
async def test_the_next_leader_delivers_what_is_left_under_the_same_ids(nats_server, has_follower):
    is_down = threading.Event()
    with serving(lambda _: (503 if is_down.is_set() else 200, b"")) as receiver:
        first, second = (with_webhooks(nats_server, receiver.url) for _ in range(2))
        added = Webhook("default", f"{receiver.url}/added", KEY, ("stalled",))
        second.settings["webhooks"] = (added, *second.settings["webhooks"])

        async def has_been_tried():
            return ("two", "cancelled") in heard(receiver)

        async with contextlib.AsyncExitStack() as stack:
            async with first:
                await submit_and_cancel(first, "one")
                await until_counted(first, "delivered", 1)
                is_down.set()
                await submit_and_cancel(first, "two", "three")
                await eventually(has_been_tried)
                if has_follower:
                    await stack.enter_async_context(second)
            is_down.clear()
            if not has_follower:
                await stack.enter_async_context(second)
            await until_counted(second, "delivered", 2)
            assert b"webhook_queued 0.0" in await second.get("/metrics")
    names = [name for name, _ in heard(receiver)]
    assert list(dict.fromkeys(names)) == ["one", "two", "three"]
    assert (names.count("one"), names.count("three")) == (1, 1)
    assert len({(request.headers["webhook-id"], request.body) for request in receiver.requests}) == 3


async def test_a_bucket_that_cannot_be_read_is_named_and_its_messages_wait(nats_server, caplog):
    async def has_warned():
        return "waits until bucket spanloom_webhooks-west can be read" in caplog.text

    async with await nats.connect(nats_server.url) as client:
        streams, name = client.jetstream(timeout=PATIENCE_S), "KV_spanloom_webhooks-west"
        await streams.add_stream(name=name, subjects=["not-a-bucket"], max_msgs_per_subject=-1)
        with serving(accept) as receiver:
            async with with_webhooks(nats_server, receiver.url) as gateway:
                await submit_and_cancel(gateway, "one")
                await eventually(has_warned)
                await streams.delete_stream(name)
                await until_counted(gateway, "delivered", 1)
    assert heard(receiver) == [("one", "cancelled")]


async def test_a_new_webhook_gets_no_history(nats_server):
    with serving(accept) as receiver:
        async with RunningGateway(nats_server.url) as gateway:
            await submit_and_cancel(gateway, "before")
        async with with_webhooks(nats_server, receiver.url) as gateway:
            await submit_and_cancel(gateway, "after")
            await until_counted(gateway, "delivered", 1)
    assert heard(receiver) == [("after", "cancelled")]


async def test_a_tenant_that_the_region_lacks_is_warned_of(nats_server, caplog):
    gateway = RunningGateway(nats_server.url)
    gateway.settings["webhooks"] = (Webhook("defualt", f"http://127.0.0.1:{free_port()}", KEY),)
    async with gateway:
        assert "webhooks[0], for defualt, gets nothing" in caplog.text


def test_a_tenant_hears_of_its_own_jobs_as_plain_text_and_not_who_evicted_them(user):
    with serving(accept) as receiver:
        user.write("hooks.json", {"webhooks": [{"tenant": "borrower", "url": receiver.url, "key": KEY}]})
        user.up(up.EXAMPLES / "checkpoints/region.yaml", "--data", "data", "--webhooks", "hooks.json")
        name = "<!channel> & <https://example.org|b>"
        job = user.submit(name=name, tenant="borrower", gpus=2, command=["sleep", "600"])
        user.wait_for(job["id"], "running")
        claim = user.submit(name="confidential", tenant="owner", gpus=2, command=["true"])
        up.eventually(lambda: len(receiver.requests) == 3)
        user.run("cancel", job["id"])
        user.submit(name="array", tenant="borrower", gpus=1, array=2, command=["false"], retries=0)
        up.eventually(lambda: len(receiver.requests) == 5)
    life = [(name, event) for event in ("started", "stopping", "started", "cancelled")]
    assert heard(receiver) == [*life, ("array", "failed")]
    message = json.loads(receiver.requests[1].body)
    assert message["blocks"][0]["text"] == {"type": "plain_text", "text": message["text"], "emoji": False}
    assert message["text"] == (
        f"Job &lt;!channel&gt; &amp; &lt;https://example.org|b&gt; ({job['id']}) of borrower in lending "
        "is being stopped, and has 60 s to save: stopped to make room for another job"
    )
    for hidden in ("confidential", "owner", claim["id"]):
        assert not any(hidden.encode() in request.body for request in receiver.requests)
