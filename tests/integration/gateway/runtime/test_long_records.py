"""A live gateway in the middle of applying a record."""

import asyncio

import pytest

from spanloom_gateway.fold import fold
from spanloom_gateway.runtime.edges import assignments
from spanloom_gateway.runtime.history.compaction import Compactor
from spanloom_gateway.runtime.log import live
from spanloom_schemas.wire.assignments import Step
from tests.support.running_gateway import PATIENCE_S, RunningGateway, ScriptedEdge, eventually


class Midway:
    """Once armed, it holds the log at the fourth pause inside a record."""

    def __init__(self, monkeypatch):
        self.is_armed, self.reached, self.may_go_on = False, asyncio.Event(), asyncio.Event()
        self.log, self._pauses, apply = None, 0, live.Log._apply

        async def noting_the_log(log, entries):
            self.log = log
            await apply(log, entries)

        monkeypatch.setattr(fold, "_STEP", 0)
        monkeypatch.setattr(live.Log, "_apply", noting_the_log)
        monkeypatch.setattr(live, "TimeBudget", lambda: self)

    async def yield_if_spent(self):
        self._pauses = self._pauses + 1 if self.is_armed and self.log.is_midway else 0
        if self._pauses == 4:
            self.reached.set()
            await self.may_go_on.wait()


@pytest.fixture
def midway(monkeypatch):
    monkeypatch.setattr(assignments, "_PROJECTED_AT_ONCE", 3)
    return Midway(monkeypatch)


async def sweep_and_half_cancel_it(gateway, edge, midway):
    await gateway.reach(await edge.report())
    sweep = await gateway.submit("sweep", gpus=1, array=8)
    assert len((await edge.assigned()).parts) == 8
    midway.is_armed = True
    cancelling = asyncio.create_task(gateway.call("DELETE", f"/v1/jobs/{sweep}"))
    await asyncio.wait_for(midway.reached.wait(), PATIENCE_S)
    return cancelling


async def test_reads_go_on_but_plans_and_edges_get_only_the_whole_record(nats_server, midway):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        cancelling = await sweep_and_half_cancel_it(gateway, edge, midway)
        planning = asyncio.create_task(gateway.call("POST", "/v1/plans", {"name": "all", "gpus": 16}))
        await edge.beat(session="new")  # which asks for all its assignments
        copies = (await gateway.get("/v1/jobs"))["jobs"][1:]
        assert 0 < sum(copy["state"] == "cancelled" for copy in copies) < 8
        assert not cancelling.done()
        assert not planning.done()
        midway.may_go_on.set()
        assert [part.step for part in (await edge.assigned()).parts] == [Step.STOP] * 8
        assert (await cancelling)[0] == (await planning)[0] == 200


async def test_a_snapshot_waits_for_the_whole_record(nats_server, midway, monkeypatch):
    found_due = asyncio.Event()

    def is_due(_):
        if midway.reached.is_set():
            found_due.set()
        return found_due.is_set()

    async def is_stored():
        return midway.log.last_snapshot.sequence

    monkeypatch.setattr(Compactor, "_is_snapshot_due", is_due)
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        cancelling = await sweep_and_half_cancel_it(gateway, edge, midway)
        await asyncio.wait_for(found_due.wait(), PATIENCE_S)
        before = midway.log.fold.sequence
        midway.may_go_on.set()
        await cancelling
        assert await eventually(is_stored) > before
