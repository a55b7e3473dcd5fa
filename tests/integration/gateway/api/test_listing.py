"""A listing is put together a few jobs at a time, which its pages must not show."""

import pytest

from spanloom_gateway.api.auth import limits
from spanloom_gateway.api.routes import jobs
from tests.support.running_gateway import RunningGateway


@pytest.mark.parametrize("step_s", [0, 60], ids=["a job at a time", "all at once"])
async def test_pages_are_full_and_the_last_has_no_cursor(nats_server, monkeypatch, step_s):
    monkeypatch.setattr(limits, "_STEP_S", step_s)
    async with RunningGateway(nats_server.url) as gateway:
        ids = [await gateway.submit(f"j{number}") for number in range(14)]
        for number in (1, 2, 7, 9):
            await gateway.call("DELETE", f"/v1/jobs/{ids[number]}")
        first = await gateway.get("/v1/jobs?state=cancelled&limit=2")
        second = await gateway.get(f"/v1/jobs?state=cancelled&limit=2&cursor={first['next']}")
        assert [job["name"] for job in first["jobs"]] == ["j1", "j2"]
        assert ([job["name"] for job in second["jobs"]], second["next"]) == (["j7", "j9"], None)
        assert await gateway.get("/v1/jobs?state=failed") == {"jobs": [], "next": None}


async def test_a_page_of_large_records_ends_early_and_the_next_goes_on(nats_server, monkeypatch):
    monkeypatch.setattr(limits, "_STEP_S", 0)
    monkeypatch.setattr(jobs, "_MAX_PAGE_BYTES", 1)
    async with RunningGateway(nats_server.url) as gateway:
        ids = [await gateway.submit() for _ in range(2)]
        first = await gateway.get("/v1/jobs")
        second = await gateway.get(f"/v1/jobs?cursor={first['next']}")
        assert [[job["id"] for job in page["jobs"]] for page in (first, second)] == [ids[:1], ids[1:]]
