"""Commands that arrive together, and would be wrong if each were decided without the others."""

import asyncio

import pytest

from tests.support.running_gateway import RunningGateway, ScriptedEdge


@pytest.fixture
async def gateway(nats_server):
    async with RunningGateway(nats_server.url) as gateway, ScriptedEdge(nats_server.url) as edge:
        await gateway.reach(await edge.report())
        # With connections open already, requests that are sent together share a record.
        await asyncio.gather(*(gateway.get("/v1/audit/head") for _ in range(17)))
        yield gateway


@pytest.mark.parametrize("kind", ["service", "slice"])
async def test_only_one_of_many_submissions_gets_a_name(gateway, kind):
    spec = {"name": "chat", "kind": kind, "gpus": 1}
    replies = await asyncio.gather(*(gateway.call("POST", "/v1/jobs", spec) for _ in range(16)))
    assert sorted(status for status, _ in replies) == [201] + [409] * 15


async def test_an_update_that_changes_nothing_does_not_undo_one_that_came_with_it(gateway):
    path = "/v1/jobs/" + await gateway.submit("chat", kind="service", image="one", command=["serve"])
    same = {"command": ["serve"]}
    changes = [*[same] * 8, {"image": "two"}, *[same] * 8]
    await asyncio.gather(*(gateway.call("PATCH", path, change) for change in changes))
    assert (await gateway.get(path))["serving"]["image"] == "two"
