"""A live gateway in the middle of applying a record."""

import asyncio
import contextlib

import pytest

from spanloom_gateway.fold import fold
from spanloom_gateway.runtime.edges import assignments
from spanloom_gateway.runtime.history.compaction import Compactor
from spanloom_gateway.runtime.leader import decider
from spanloom_gateway.runtime.log import live
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_schemas.wire.assignments import Step
from tests.support.log_builder import SUBJECTS
from tests.support.running_gateway import PATIENCE_S, RunningGateway, ScriptedEdge, eventually


class Midway:
    """Once armed, it holds the log at the fourth pause inside a record."""

    def __init__(self, monkeypatch):
        self.is_armed, self.reached, self.may_go_on = False, asyncio.Event(), asyncio.Event()
        self.log, self._pauses, apply = None, 0, live.Log._apply
        self._waiting, wait = set(), live.Log.wait_until_whole

        async def noting_the_log(log, entries):
            self.log = log
            await apply(log, entries)

        async def noting_the_task(log):
            if self.reached.is_set():
                self._waiting.add(asyncio.current_task())
            await wait(log)

        monkeypatch.setattr(fold, "_STEP", 0)
        monkeypatch.setattr(live.Log, "wait_until_whole", noting_the_task)
        monkeypatch.setattr(live.Log, "_apply", noting_the_log)
        monkeypatch.setattr(live, "TimeBudget", lambda: self)

    async def yield_if_spent(self):
        self._pauses = self._pauses + 1 if self.is_armed and self.log.is_midway else 0
        if self._pauses == 4:
            self.reached.set()
            await self.may_go_on.wait()

    async def until_waiting(self, tasks):
        async def have_come():
            return len(self._waiting) >= tasks

        await eventually(have_come)


@pytest.fixture
def midway(monkeypatch):
    monkeypatch.setattr(assignments, "_PROJECTED_AT_ONCE", 3)
    monkeypatch.setattr(decider, "ANSWER_WITHIN_S", 600)
    return Midway(monkeypatch)


def running(nats_server):
    return RunningGateway(nats_server.url, hold_timeout_s=600)


async def sweep_and_half_cancel_it(gateway, edge, midway):
    await gateway.reach(await edge.report())
    sweep = await gateway.submit("sweep", gpus=1, array=8)
    assert len((await edge.assigned()).parts) == 8
    midway.is_armed = True
    cancelling = asyncio.create_task(gateway.call("DELETE", f"/v1/jobs/{sweep}"))
    await asyncio.wait_for(midway.reached.wait(), PATIENCE_S)
    return cancelling


async def test_probes_are_answered_but_requests_and_edges_get_only_the_whole_record(nats_server, midway):
    async with running(nats_server) as gateway, ScriptedEdge(nats_server.url) as edge:
        cancelling = await sweep_and_half_cancel_it(gateway, edge, midway)
        before = midway.log.fold.sequence
        paths = ("/v1/jobs", f"/v1/region?at={before}", "/metrics")
        reading = asyncio.gather(*map(gateway.get, paths))
        asking = asyncio.create_task(edge.client.request(SUBJECTS.submissions("a"), b"{}", PATIENCE_S))
        await midway.until_waiting(len(paths) + 1)
        await edge.beat(session="new")  # which asks for all its assignments
        await gateway.get("/healthz")
        midway.may_go_on.set()
        page, region_before, metrics = await reading
        assert [job["state"] for job in page["jobs"]] == ["cancelled"] * 9
        assert not region_before["jobs"].get("cancelled")
        assert b'spanloom_jobs{state="cancelled"} 9.0' in metrics
        assert [part.step for part in (await edge.assigned()).parts] == [Step.STOP] * 8
        assert (await cancelling)[0] == 200
        await asking


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_work_that_began_earlier_resumes_only_after_the_record(nats_server, midway, is_cancelled):
    woken = asyncio.Event()

    async def count_ended():
        with contextlib.suppress(asyncio.CancelledError):  # as a timeout inside it would be
            await woken.wait()
        return len(midway.log.fold.state.jobs.finished)

    async def request():
        return await midway.log.between_records(count_ended())

    async with running(nats_server) as gateway, ScriptedEdge(nats_server.url) as edge:
        counting = asyncio.create_task(request())
        cancelling = await sweep_and_half_cancel_it(gateway, edge, midway)
        woken.set()
        await midway.until_waiting(1)
        if is_cancelled:
            counting.cancel()
            await asyncio.sleep(0)
        midway.may_go_on.set()
        assert await counting == 9
        await cancelling


async def test_a_takeover_decides_its_first_record_on_the_whole_state(nats_server, midway):
    ended = []

    def first_decisions(_):
        ended.append(len(midway.log.fold.state.jobs.finished))
        return []

    async with running(nats_server) as gateway, ScriptedEdge(nats_server.url) as edge:
        cancelling = await sweep_and_half_cancel_it(gateway, edge, midway)
        taking = asyncio.create_task(Writer(midway.log).take_fence(2, first_decisions))
        await asyncio.sleep(0)
        midway.may_go_on.set()
        await asyncio.gather(taking, cancelling)
    assert ended == [9]


async def test_a_gateway_that_is_stopped_finishes_the_record(nats_server, midway):
    async with running(nats_server) as gateway, ScriptedEdge(nats_server.url) as edge:
        cancelling = await sweep_and_half_cancel_it(gateway, edge, midway)
        before = midway.log.fold.sequence
    await asyncio.gather(cancelling, return_exceptions=True)
    assert (midway.log.fold.sequence, len(midway.log.fold.state.jobs.finished)) == (before + 1, 9)
    assert not midway.log.is_midway


async def test_a_snapshot_waits_for_the_whole_record(nats_server, midway, monkeypatch):
    found_due = asyncio.Event()

    def is_due(_):
        if midway.reached.is_set():
            found_due.set()
        return found_due.is_set()

    async def is_stored():
        return midway.log.last_snapshot.sequence

    monkeypatch.setattr(Compactor, "_is_snapshot_due", is_due)
    async with running(nats_server) as gateway, ScriptedEdge(nats_server.url) as edge:
        cancelling = await sweep_and_half_cancel_it(gateway, edge, midway)
        await asyncio.wait_for(found_due.wait(), PATIENCE_S)
        before = midway.log.fold.sequence
        midway.may_go_on.set()
        await cancelling
        assert await eventually(is_stored) > before
