"""A job's trace, as a collector receives it."""

import json
import os
from collections import Counter

import pytest

from spanloom import Client
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.observations import PartHeld
from spanloom_schemas.wire.tracing import NO_TRACER, open_tracer
from tests.support.otlp import receiver
from tests.support.running_gateway import RunningGateway, ScriptedEdge
from tests.support.up import PATIENCE_S, TWO_HALLS, eventually


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TRACEPARENT"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def collector(monkeypatch):
    with receiver() as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        yield server


def test_a_spanning_job_makes_one_connected_trace_to_each_edge_and_back(collector, user):
    welcome = json.loads(user.up(user.write("region.json", TWO_HALLS), "--data", "data", "--json").welcome)
    client = Client(welcome["url"], (user.home / "data/admin.token").read_text())
    job = client.submit({"name": "wide", "gpus": 32, "command": ["sleep", "0.2"], "env": {"WORD": "hush"}})
    assert client.wait(job, timeout_s=PATIENCE_S).state == "succeeded"

    def whole_trace():
        spans = collector.spans()
        traces = {span.trace for span in spans if span.attributes.get("spanloom.job") == job.id}
        found = [span for span in spans if span.trace in traces]
        names = Counter(span.name for span in found)
        return names["job.succeeded"] and names["run"] == 2 and found

    spans = eventually(whole_trace)
    by_id = {span.id: span for span in spans}
    assert len({span.trace for span in spans}) == 1
    (root,) = (span for span in spans if span.parent not in by_id)
    assert (root.name, root.parent, root.attributes["http.response.status_code"]) == (
        "POST /v1/jobs",
        "",
        201,
    )
    decided = {span.name for span in spans if span.service == "spanloom-gateway" and span.parent == root.id}
    assert decided >= {"job.submitted", "wait", "gang.placed", "gang.committed", "gang.released"}
    for cluster in "ab":
        there = [span for span in spans if span.attributes.get("spanloom.cluster") == cluster]
        phases = [span.name for span in there if span.service == "spanloom-edge"]
        assert phases == ["hold", "await commit", "start", "run"]
        back = {span.name: by_id[span.parent] for span in there if span.service == "spanloom-gateway"}
        causes = {name: (cause.name, cause.attributes["spanloom.cluster"]) for name, cause in back.items()}
        assert causes == {
            "part.held": ("hold", cluster),
            "part.started": ("start", cluster),
            "part.ended": ("run", cluster),
        }
    assert not any(b"hush" in request.body for request in collector.requests)


async def test_a_trace_goes_on_under_the_next_gateway_which_repeats_nothing(collector, nats_server):
    async with ScriptedEdge(nats_server.url) as edge:
        async with RunningGateway(nats_server.url) as first:
            await edge.report()
            job = await first.submit()
            (part,) = (await edge.assigned()).parts
        async with RunningGateway(nats_server.url) as second:
            await edge.observe(PartHeld("a", part.attempt))
            await edge.assigned(lambda given: any(part.step > 1 for part in given.parts))
            await second.call("DELETE", f"/v1/jobs/{job}")
    spans = collector.spans()
    (root,) = (span for span in spans if span.name == "POST /v1/jobs")
    names = Counter(span.name for span in spans if span.parent == root.id)
    assert [names[name] for name in ("job.submitted", "part.held", "gang.committed", "job.cancelled")] == [
        1
    ] * 4
    assert [span.links for span in spans if span.name == "DELETE /v1/jobs/{id}"] == [[root.id]]


async def test_a_request_that_its_caller_does_not_sample_makes_no_spans(collector, nats_server):
    async with RunningGateway(nats_server.url) as gateway:
        job = await gateway.submit(headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-00"})
        await gateway.submit(headers={"traceparent": "nonsense"})
    traced = {span.attributes["spanloom.job"] for span in collector.spans() if span.name == "job.submitted"}
    assert len(traced) == 1
    assert job not in traced


async def test_with_tracing_off_the_log_holds_no_trace(nats_server):
    async with RunningGateway(nats_server.url) as gateway:
        await gateway.submit()
        assert not any("traces" in body for body in await gateway.records())


@pytest.mark.parametrize(("name", "value"), [("OTEL_SDK_DISABLED", "TRUE"), ("OTEL_TRACES_EXPORTER", "none")])
def test_the_standard_switches_turn_it_off(collector, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with open_tracer("test") as tracer:
        assert tracer is NO_TRACER


@pytest.mark.parametrize("name", ["OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_PROTOCOL"])
def test_an_unknown_exporter_or_protocol_is_named(collector, monkeypatch, name):
    monkeypatch.setenv(name, "pigeon")
    with pytest.raises(InputError, match=f"{name}: .*pigeon"), open_tracer("test"):
        pass
