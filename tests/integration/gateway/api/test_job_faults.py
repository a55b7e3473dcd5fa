"""A job that cannot be shown or assigned is failed, and everything else goes on."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from spanloom.cli import main
from spanloom_gateway.core import effort
from spanloom_gateway.core.assignments import edges
from spanloom_gateway.core.queries import console, explain, jobs, visibility
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_schemas.log.observations import PartEnded, PartHeld, PartStarted
from spanloom_schemas.wire.assignments import Step
from tests.support.callers import issue, shared_gateway
from tests.support.running_gateway import PATIENCE_S, ScriptedEdge, eventually


@pytest.fixture
async def gateway(nats_server):
    async with shared_gateway(nats_server.url) as running:
        yield running


@pytest.fixture
async def edge(gateway, nats_server):
    async with ScriptedEdge(nats_server.url) as scripted:
        await gateway.reach(await scripted.report())
        yield scripted


@pytest.fixture
def break_for_bad(monkeypatch):
    """Makes a function raise whenever it is given the job named `bad`, or that job's spec."""

    def patch(owner, name):
        function = getattr(owner, name)

        def broken(*given, **named):
            if any(getattr(getattr(each, "spec", each), "name", None) == "bad" for each in given):
                raise ZeroDivisionError("the fault")
            return function(*given, **named)

        monkeypatch.setattr(owner, name, broken)

    return patch


async def until_failed(gateway, job, caplog):
    (failure,) = await eventually(lambda: gateway.events("job.failed"))
    assert (failure["job"], failure["reason"]["code"]) == (job, "internal_error")
    assert b"\nspanloom_job_faults_total 1.0\n" in await gateway.get("/metrics")
    assert caplog.text.count("ZeroDivisionError: the fault") == 1


@pytest.mark.parametrize(
    ("path", "key", "kind"),
    [("/v1/jobs", "jobs", "job"), ("/v1/roster", "jobs", "job"), ("/v1/slices", "slices", "slice")],
)
async def test_a_listing_degrades_only_that_job(gateway, break_for_bad, caplog, path, key, kind):
    bad, _ = [await gateway.submit(name, tenant="zebra", kind=kind) for name in ("bad", "good")]
    break_for_bad(Reasons, "of")
    rows = (await gateway.get(path))[key]
    assert [row["reason"]["code"] for row in rows] == ["internal_error", "cluster_unreported"]
    await gateway.get(path)
    await until_failed(gateway, bad, caplog)


@pytest.mark.parametrize(
    ("owner", "name", "path"),
    [
        (jobs, "_state_of", "/v1/region"),
        (jobs, "_state_of", "/metrics"),
        (console, "_holding_of", "/v1/holdings"),
    ],
)
async def test_totals_go_on(gateway, edge, break_for_bad, caplog, owner, name, path):
    bad = await gateway.submit("bad", tenant="zebra")
    await edge.assigned()
    break_for_bad(owner, name)
    await gateway.get(path)
    await until_failed(gateway, bad, caplog)


@pytest.mark.parametrize("inline_steps", [-1, 512], ids=["in a fork", "inline"])
async def test_an_explanation_says_so(gateway, break_for_bad, caplog, monkeypatch, inline_steps):
    monkeypatch.setattr(effort, "MAX_INLINE_STEPS", inline_steps)
    bad = await gateway.submit("bad", tenant="zebra")
    break_for_bad(explain, "_why_not")
    assert (await gateway.get(f"/v1/jobs/{bad}/why"))["job"]["reason"]["code"] == "internal_error"
    await until_failed(gateway, bad, caplog)


async def test_an_event_stream_goes_on(gateway, edge, break_for_bad, caplog):
    zoe, bad = await issue(gateway, "zoe", "zebra"), await gateway.submit("bad", tenant="zebra")
    await edge.observe(PartEnded("a", (await edge.assigned()).parts[0].attempt, "lost", "gone"))
    await eventually(lambda: gateway.events("gang.aborted"))
    good = await gateway.submit("good", tenant="zebra")
    break_for_bad(visibility, "_rebuilt_reason")
    seen = b""
    async with asyncio.timeout(PATIENCE_S), gateway.http.get("/v1/events?since=0", headers=zoe) as stream:
        while good.encode() not in seen:
            seen += await stream.content.readany()
    assert b"internal_error" in seen
    await until_failed(gateway, bad, caplog)


async def test_a_job_that_cannot_be_assigned_gives_its_gpus_to_the_next(gateway, edge, break_for_bad, caplog):
    break_for_bad(edges, "_program")
    bad, good = [await gateway.submit(name, tenant="zebra", gpus=16) for name in ("bad", "good")]
    (part,) = (await edge.assigned()).parts
    assert (part.attempt.job, part.step) == (bad, Step.STOP)
    await edge.observe(PartEnded("a", part.attempt, "stopped"))
    (part,) = (await edge.assigned(lambda sent: any(each.attempt.job == good for each in sent.parts))).parts
    await edge.observe(PartHeld("a", part.attempt), PartStarted("a", part.attempt))
    assert (await edge.assigned()).parts[0].step is Step.RUN
    await until_failed(gateway, bad, caplog)


async def test_audit_state_warns_and_shows_the_rest(gateway, break_for_bad, tmp_path):
    bad, _ = [await gateway.submit(name, tenant="zebra") for name in ("bad", "good")]
    (export := tmp_path / "log").write_bytes(await gateway.get("/v1/audit/export"))
    break_for_bad(Reasons, "of")
    result = CliRunner().invoke(main, ["audit", "state", str(export), "--json"])
    codes = [job["reason"]["code"] for job in json.loads(result.stdout)["jobs"]]
    assert codes == ["internal_error", "cluster_unreported"]
    assert f"job {bad} is shown only in part: ZeroDivisionError" in result.stderr


async def test_an_arrays_copies_reach_their_edge_with_one_program(gateway, edge):
    env = {f"V{at}": "v" * 100 for at in range(2000)}
    await gateway.submit(tenant="zebra", gpus=1, array=16, command=["true"], env=env)
    programs = [part.gang.program for part in (await edge.assigned()).parts]
    assert (len(programs) > 1, len(set(map(id, programs))), programs[0].env) == (True, 1, env)
