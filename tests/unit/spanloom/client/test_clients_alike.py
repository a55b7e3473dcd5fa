"""What both clients do when the gateway, or the way to it, misbehaves."""

import contextlib
import inspect
import itertools
import json
import pickle
import socket
import ssl
import subprocess
import sys
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from opentelemetry.sdk.trace import TracerProvider

import spanloom
from spanloom.client.watch import EntryReader
from spanloom_schemas.api.access import WARNING_HEADER
from tests.support.certificates import certificate
from tests.support.clients import client_of
from tests.support.web import serving

SPEC = {"name": "j", "gpus": 8}
BUSY = 503, b'{"detail": "no leader", "code": "unavailable"}'
TOO_FAST = 429, b'{"detail": "slow down", "code": "rate_limited"}'
CUT_SHORT = 201, b'{"id"', ("Content-Length", "999")


def record(job_id="id-1", state="queued", **changes):
    rest = {"tenant": "t", "class": "batch", "priority": 0, "gpus": 8, "submitted_s": 0, "submitted_by": "me"}
    return {"id": job_id, "name": "j", "state": state, "reason": None, "runs": [], **rest, **changes}


def ok(body, *headers):
    return 200, json.dumps(body).encode(), *headers


def message(sequence):
    return b'id: %d\ndata: {"sequence":%d,"events":[{"type":"new.kind.v9"}]}\n\n' % (sequence, sequence)


@pytest.fixture(params=["blocking", "asynchronous"])
def kind(request, monkeypatch):
    monkeypatch.setattr("spanloom.client.request._FIRST_PAUSE_S", 0)
    monkeypatch.delenv("TRACEPARENT", raising=False)
    return request.param


@pytest.fixture
def scripted(kind):
    """A client, and the requests to a server that gives these answers in turn and then the last for ever."""
    with contextlib.ExitStack() as stack:

        def start(*answers, **options):
            script = itertools.chain(answers, itertools.repeat(answers[-1]))
            server = stack.enter_context(serving(lambda _: next(script)))
            return stack.enter_context(client_of(kind, server.url, "secret", **options)), server.requests

        yield start


def test_usage_is_asked_for_by_its_keys_and_period(scripted):
    client, requests = scripted(ok({"usage": [{"user": "ada", "gpu_hours": 1.5}], "counted_to_s": 9}))
    assert client.usage("user", "day", from_s=3).usage == [{"user": "ada", "gpu_hours": 1.5}]
    assert parse_qs(urlsplit(requests[0].path).query) == {"by": ["user,day"], "from_s": ["3"]}


def test_a_submission_is_sent_again_under_one_key_and_the_next_has_another(scripted):
    client, requests = scripted(BUSY, CUT_SHORT, TOO_FAST, ok(record()))
    assert client.submit(SPEC).id == "id-1"
    client.submit(spanloom.JobSpec(name="j", gpus=8))
    keys = [request.headers["Idempotency-Key"] for request in requests]
    assert keys[:4] == [keys[0]] * 4
    assert keys[4] != keys[0]
    assert [json.loads(request.body) for request in requests] == [SPEC] * 5


def test_a_rate_limit_is_waited_out_for_as_long_as_it_says(scripted):
    client, _ = scripted(
        (*TOO_FAST, ("Retry-After", "1")), (*TOO_FAST, ("Retry-After", "soon")), ok(record())
    )
    began_s = time.monotonic()
    assert client.submit(SPEC).id == "id-1"
    assert time.monotonic() >= began_s + 1


def test_a_submission_in_doubt_gives_its_key_even_if_the_last_answer_was_too_fast(scripted):
    client, requests = scripted(BUSY, TOO_FAST, retries=2)
    with pytest.raises(spanloom.UnavailableError, match="no leader") as caught:
        client.submit(SPEC)
    assert len(requests) == 3
    assert pickle.loads(pickle.dumps(caught.value)).key == requests[0].headers["Idempotency-Key"]


def test_a_post_with_no_key_is_sent_again_only_if_it_was_surely_not_taken(scripted):
    client, requests = scripted(TOO_FAST, BUSY, ok({}))
    with pytest.raises(spanloom.UnavailableError):
        client.call("POST", "/v1/tokens", dict, {"holder": "me"})
    assert len(requests) == 2


@pytest.mark.parametrize(
    ("answer", "error", "code"),
    [
        ((422, b'{"detail": "too big", "code": "never_fits"}'), spanloom.RefusalError, "never_fits"),
        ((403, b'{"detail": "not yours", "code": "forbidden"}'), spanloom.ClientError, "forbidden"),
        ((401, b"{}"), spanloom.ClientError, "unauthorized"),
        ((307, b"", ("Location", "/elsewhere")), spanloom.ClientError, "bad_answer"),
        ((200, b"<html>"), spanloom.ClientError, "bad_answer"),
    ],
)
def test_a_lasting_failure_is_raised_at_once_with_its_code(scripted, answer, error, code):
    client, requests = scripted(answer)
    with pytest.raises(spanloom.ClientError) as caught:
        client.submit(SPEC)
    assert (type(caught.value), caught.value.code, len(requests)) == (error, code, 1)


@pytest.mark.parametrize(("listens", "code"), [(False, "unreachable"), (True, "unavailable")])
def test_a_closed_port_is_told_from_a_server_that_says_nothing(kind, listens, code):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        with (
            client_of(kind, url, "secret", timeout_s=0.1 if listens else 60, retries=0) as client,
            pytest.raises(spanloom.UnavailableError, match=url) as caught,
        ):
            client.region()
    assert caught.value.code == code


def test_a_certificate_is_trusted_only_once_its_authority_is_named(kind, tmp_path, monkeypatch):
    authority, tls = certificate(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(authority, tmp_path / "tls.key")
    with serving(lambda _: ok(record(), ("Content-Length", len(json.dumps(record()))))) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        url = server.url.replace("http:", "https:")
        with client_of(kind, url, "secret") as client, pytest.raises(spanloom.ClientError, match="CA_FILE"):
            client.job("id-1")
        assert server.requests == []
        monkeypatch.setenv("SPANLOOM_CA_FILE", str(authority))
        with client_of(kind, url, "secret") as client:
            assert client.job("id-1").name == "j"


def test_pages_are_fetched_as_they_are_reached_and_one_that_fails_is_fetched_again(scripted):
    first, last = {"jobs": [record("a")], "next": "7"}, {"jobs": [record("b")], "next": None}
    client, requests = scripted(ok(first), BUSY, ok(last))
    jobs = client.jobs(tenant="r&d/llm")
    assert (next(jobs).id, len(requests)) == ("a", 1)
    assert [job.id for job in jobs] == ["b"]
    assert parse_qs(urlsplit(requests[2].path).query) == {
        "tenant": ["r&d/llm"],
        "limit": ["500"],
        "cursor": ["7"],
    }


def test_events_resume_after_the_last_whole_message(scripted):
    head, cut = ok({"sequence": 3, "at_s": 0}), (200, b":\n\n" + message(4) + message(6)[:-9])
    client, requests = scripted(head, BUSY, cut, (200, message(6) + message(7)), BUSY, retries=2)
    seen = []
    with pytest.raises(spanloom.UnavailableError):
        seen.extend(entry.sequence for entry in client.events())
    assert seen == [4, 6, 7]
    assert [request.path.partition("since=")[2] for request in requests[1:]] == ["3", "3", "4", "7", "7"]


def test_events_are_the_same_however_the_bytes_are_cut():
    stream = b":\n\n" + message(1) + b":\n\n" + message(2)
    for size in range(1, len(stream)):
        reader = EntryReader()
        entries = [
            entry for at in range(0, len(stream), size) for entry in reader.feed(stream[at : at + size])
        ]
        assert entries == [spanloom.LogEntry(n, [{"type": "new.kind.v9"}]) for n in (1, 2)]


def test_a_watch_gives_each_change_once_and_ends_with_the_job(scripted):
    client, _ = scripted(*(ok(record(state=state)) for state in ("queued", "queued", "running", "failed")))
    assert [job.state for job in client.watch("id-1")] == ["queued", "running", "failed"]
    assert client.wait("id-1", "running").state == "failed"


def test_a_wait_that_runs_out_says_why_the_job_waits(scripted):
    client, _ = scripted(ok(record(reason={"code": "no_room", "message": "the hall is full"})))
    with pytest.raises(TimeoutError, match=r"j \(id-1\) is still queued after 0.1 s: the hall is full"):
        client.wait("id-1", timeout_s=0.1)


def test_the_gateways_warnings_are_pythons(scripted):
    client, _ = scripted(ok(record(), (WARNING_HEADER, "env.KEY looks like a secret")))
    with pytest.warns(UserWarning, match="looks like a secret"):
        client.submit(SPEC)


def test_the_callers_span_goes_with_a_request_or_else_the_inherited_one(scripted, monkeypatch):
    inherited = f"00-{'a' * 32}-{'b' * 16}-01"
    monkeypatch.setenv("TRACEPARENT", inherited)
    client, requests = scripted(ok(record()))
    with TracerProvider().get_tracer("caller").start_as_current_span("work") as span:
        client.job("id-1")
    client.job("id-1")
    assert f"{span.get_span_context().span_id:016x}" in requests[0].headers["traceparent"]
    assert requests[1].headers["traceparent"] == inherited


def test_a_bad_address_or_key_is_named_before_anything_is_sent(kind, scripted):
    with pytest.raises(spanloom.InputError, match="url: expected"), client_of(kind, "gateway:7420", "secret"):
        pass
    client, requests = scripted(ok(record()))
    with pytest.raises(spanloom.InputError, match="key: expected"):
        client.submit(SPEC, key="two\nlines")
    assert requests == []


def test_a_misspelt_state_or_a_path_with_no_slash_is_named_before_anything_is_sent(scripted):
    client, requests = scripted(ok(record(state="failed")))
    with pytest.raises(spanloom.InputError, match="the nearest is 'running'"):
        client.wait("id-1", "runing")
    with pytest.raises(spanloom.InputError, match="path"):
        client.call("GET", "v1/region", dict)
    assert requests == []


def test_both_clients_take_the_same_arguments():
    for name in ("__init__", *(name for name in dir(spanloom.Client) if name[0] != "_")):
        one, other = (
            inspect.signature(getattr(each, name)) for each in (spanloom.Client, spanloom.AsyncClient)
        )
        assert one.parameters == other.parameters


def test_every_export_exists_and_the_blocking_client_loads_nothing_slow():
    assert all(getattr(spanloom, name).__name__ == name for name in spanloom.__all__)
    script = "import spanloom, sys; spanloom.Client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"aiohttp", "asyncio", "click", "opentelemetry", "spanloom_gateway", "yaml"} & set(loaded)
