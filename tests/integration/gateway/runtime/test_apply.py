"""Changing a region while it runs: through the API, and through `spanloom apply` under `up`."""

import asyncio
import contextlib
import re

import psutil
import pytest
from msgspec.structs import replace

from spanloom_schemas.spec.region import Policy
from tests.support import up
from tests.support.nats import free_port
from tests.support.running_gateway import RunningGateway, ScriptedEdge, eventually
from tests.support.up import TWO_HALLS

WEST = {"name": "west", "clusters": ["a"], "policy": {"silent_after_s": 600}}
TEAMS = [{"name": "lab", "children": [{"name": "llm"}]}, {"name": "ops"}]


@pytest.fixture
async def gateway(nats_server):
    async with RunningGateway(nats_server.url) as gateway:
        yield gateway


async def apply(gateway, query="", **changes):
    return await gateway.call("PUT", f"/v1/region{query}", WEST | changes)


async def top_tenants(gateway):
    return [tenant["path"] for tenant in (await gateway.get("/v1/tenants"))["tenants"]]


async def test_a_change_is_logged_once_with_its_actor_and_a_dry_run_not_at_all(gateway):
    answers = [await apply(gateway, query, tenants=TEAMS) for query in ("?dry_run=true", "", "")]
    assert [(status, report["changed"]) for status, report in answers] == [
        (200, True),
        (200, True),
        (200, False),
    ]
    assert [event["actor"] for event in await gateway.events("region.configured")] == ["operator", "admin"]
    assert await top_tenants(gateway) == ["lab", "ops"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"name": "east"}, "serves region 'west', not 'east'"),
        ({"tenant": TEAMS}, "tenant"),
        ({"tenants": [{"name": "t", "weight": 0}]}, "tenants[0].weight"),
        ({"tenants": [{"name": "t", "floor": {"gpus": 9}, "ceiling": {"gpus": 8}}]}, "its floor is 9"),
        (
            {
                "tenants": [
                    {"name": "t", "floor": {"gpus": 1}, "children": [{"name": "u", "floor": {"gpus": 2}}]}
                ]
            },
            "children's floors add up to 2",
        ),
        ({"clusters": []}, "at least one cluster"),
        ({"spine": [{"between": ["a", "b"], "gbps": 1}]}, "spine[0].between"),
        ({"spine": [{"between": ["a", "a"], "gbps": 1}]}, "to itself"),
        ({"hardware": {"b": {"inventory": {"levels": [], "profiles": {}, "groups": []}}}}, "hardware"),
    ],
)
async def test_a_bad_region_is_refused_whole(gateway, changes, said):
    before = await gateway.export()
    status, problem = await apply(gateway, **changes)
    assert (status, said in problem["detail"]) == (400, True), problem
    assert await gateway.export() == before


@pytest.mark.parametrize("query", ["", "?dry_run=true"])
async def test_a_tenant_that_has_jobs_cannot_be_removed(gateway, query):
    await gateway.submit("mine")
    status, problem = await apply(gateway, query, tenants=TEAMS)
    assert (status, "such as mine" in problem["detail"]) == (409, True)
    assert await top_tenants(gateway) == ["default"]


async def test_a_region_may_be_larger_than_any_other_request(gateway):
    tenants = [{"name": f"{index:0200}"} for index in range(1500)]
    assert (await apply(gateway, tenants=tenants))[0] == 200


async def test_a_change_is_alone_in_its_record_however_busy_the_gateway(gateway, nats_server):
    async def submit():
        for _ in range(10):
            await gateway.submit(gpus=1)

    async with ScriptedEdge(nats_server.url) as edge:
        await gateway.reach(await edge.report(nodes=16))
        changes = [apply(gateway, tenants=[{"name": "default", "weight": n}]) for n in range(2, 12)]
        await asyncio.gather(*(submit() for _ in range(8)), *changes)
    kinds = [[event["type"] for event in body["events"]] for body in await gateway.records()]
    assert [record for record in kinds[1:] if "region.configured.v1" in record] == [
        ["region.configured.v1"]
    ] * 10


async def test_heartbeats_and_silence_follow_the_applied_clusters_and_policy(gateway, nats_server):
    await apply(gateway, clusters=["b"])
    await apply(gateway, clusters=["a", "c"], policy={"silent_after_s": 0.2})

    async def both_silent():
        return len(events := await gateway.events("cluster.silent")) == 2 and events

    assert [event["cluster"] for event in await eventually(both_silent)] in (["a", "c"], ["c", "a"])
    async with ScriptedEdge(nats_server.url) as edge:

        async def heard():
            await edge.beat()
            return await gateway.events("cluster.heard")

        await eventually(heard)


async def test_a_restart_keeps_what_was_applied_until_the_file_is_edited(nats_server):
    async def restart(min_run_s, then_apply=None):
        gateway = RunningGateway(nats_server.url)
        policy = Policy(silent_after_s=600, min_run_s=min_run_s)
        gateway.settings["config"] = replace(gateway.settings["config"], policy=policy)
        async with gateway:
            in_force = (await gateway.events("region.configured"))[-1]["config"]["policy"]["min_run_s"]
            if then_apply:
                await apply(gateway, policy={"silent_after_s": 600, "min_run_s": then_apply})
        return in_force

    assert await restart(1, then_apply=2) == 1
    assert await restart(1) == 2
    assert await restart(2, then_apply=3) == 2  # the file has caught up with what was applied
    assert await restart(2) == 3
    assert await restart(4) == 4


@pytest.mark.parametrize("is_rolling", [False, True])
async def test_an_edited_file_keeps_what_was_applied_through_later_restarts(nats_server, is_rolling):
    def started_with(min_run_s):
        gateway = RunningGateway(nats_server.url)
        policy = Policy(silent_after_s=600, min_run_s=min_run_s)
        gateway.settings["config"] = replace(gateway.settings["config"], policy=policy)
        gateway.settings["config_written_s"] = min_run_s
        return gateway

    async def in_force(gateway):
        config = (await gateway.events("region.configured"))[-1]["config"]
        return config["policy"]["min_run_s"], config.get("tenants")

    quota = [{"name": "default", "ceiling": {"gpus": 8}}]
    async with contextlib.AsyncExitStack() as running:
        gateway = await running.enter_async_context(started_with(1))
        await apply(gateway, tenants=quota, policy={"silent_after_s": 600, "min_run_s": 1})
        for edited in (2, 2, 3):
            if not is_rolling:
                await running.aclose()
            gateway = await running.enter_async_context(started_with(edited))

            async def has_the_edit(gateway=gateway, edited=edited):
                return (await in_force(gateway))[0] == edited

            await eventually(has_the_edit)
            assert await in_force(gateway) == (edited, quota)


def hall(name, nodes):
    return {"name": name, "nodes": [{"names": f"{name}[0-{nodes - 1}]", "profile": "node"}]}


def edges(process):
    lines = {
        child.pid: child.cmdline()
        for child in psutil.Process(process.pid).children()
        if not up.is_gone(child)
    }
    return {line[-2]: pid for pid, line in lines.items() if "edge" in line}


def gpus(user):
    clusters = user.json("status")["clusters"]
    return {cluster["name"]: sum(pool["gpus"] for pool in cluster["pools"]) for cluster in clusters}


def test_under_up_edges_follow_the_applied_clusters_and_a_restart_keeps_them(user):
    start = user.write("region.json", TWO_HALLS), "--data", "data"
    process = user.up(*start)
    assert "already matches" in user.run("apply", "region.json").stdout
    for name in "ab":
        user.submit(name=f"in-{name}", gpus=8, clusters=[name], command=["sleep", "600"])
    runs = user.wait_for("in-a", "running")["runs"]
    before = edges(process)

    links = [{"between": ["a", "c"], "gbps": 400}]
    grown = TWO_HALLS | {"clusters": [hall("a", 2), hall("b", 3), hall("c", 1)], "spine": links}
    report = user.json("apply", user.write("grown.json", grown), "--dry-run")
    assert [job["name"] for job in report["evicted"]] == ["in-b"]
    assert edges(process) == before
    applied = user.json("apply", "grown.json")
    for planned, evicted in zip(report["evicted"], applied["evicted"], strict=True):
        assert 0 < planned.pop("cost")["redone"] < evicted.pop("cost")["redone"]
    assert applied == report
    up.eventually(lambda: gpus(user) == {"a": 16, "b": 24, "c": 8})
    user.submit(name="spans", gpus=16, clusters=["a", "c"], within="region", command=["true"])
    assert user.wait_for("spans", "succeeded")["runs"][0]["spine"][0]["between"] == ["a", "c"]

    shrunk = user.write("shrunk.json", grown | {"clusters": [hall("a", 2), hall("c", 1)]})
    assert re.search("shrunk.json: cluster b still runs jobs", user.run("apply", shrunk, status=1).stderr)
    user.run("cancel", "in-b")
    user.wait_for("in-b", "cancelled")
    user.run("apply", shrunk)
    up.eventually(lambda: edges(process).keys() == {"a", "c"})
    assert edges(process)["a"] == before["a"]
    assert user.wait_for("in-a", "running")["runs"] == runs

    for arguments in (start, start[1:]):
        process.terminate()
        process.wait(up.PATIENCE_S)
        process = user.up(*arguments)
        assert gpus(user) == {"a": 16, "c": 8}


def test_under_up_an_edited_file_keeps_what_was_applied(user):
    a, b = TWO_HALLS["clusters"]
    process = user.up(user.write("region.json", TWO_HALLS), "--data", "data")
    applied = {"tenants": [{"name": "default", "ceiling": {"gpus": 8}}], "clusters": [hall("a", 3), b]}
    user.run("apply", user.write("applied.json", TWO_HALLS | applied))
    process.terminate()
    process.wait(up.PATIENCE_S)

    edited = TWO_HALLS | {"clusters": [a, hall("b", 1), hall("c", 1)]}
    process = user.up(user.write("region.json", edited), "--data", "data")
    up.eventually(lambda: gpus(user) == {"a": 24, "b": 8, "c": 8})
    assert user.json("tenants")["tenants"][0]["ceiling"] == {"gpus": 8}
    assert any("is kept: tenants.default.ceiling.gpus" in line for line in process.stderr)


def test_a_dry_run_names_whom_a_new_floor_evicts_and_tenants_shows_the_result(user):
    def tree(floor):
        lab = {"name": "lab", "floor": {"gpus": floor}, "children": [{"name": "llm"}]}
        return user.write(f"floor-{floor}.json", TWO_HALLS | {"tenants": [lab, {"name": "ops"}]})

    user.up(tree(0), "--data", "data")
    user.submit(name="borrower", tenant="ops", gpus=32)
    user.submit(name="owner", tenant="lab/llm", gpus=8)
    shown = user.run("tenants").stdout
    assert re.search(r"^ops +1 +- +- +32 gpus.* 32 gpus +\S+ +100.0% +0$", shown, re.MULTILINE), shown

    shown = user.run("apply", tree(64), "--dry-run").stdout
    assert re.search(r"(?s)would evict 1 job.*borrower +ops.*Warning: Floors promise 64 gpus", shown)
    assert user.json("why", "borrower")["job"]["runs"][-1]["end_s"] is None

    user.run("apply", tree(64))
    user.wait_for("owner", "running")
    shown = user.run("tenants").stdout
    assert re.search(r"^  llm +1 +32 gpus +- +8 gpus.* 25.0% +0$", shown, re.MULTILINE), shown
    assert "scaled down" in shown
    other = user.write("other.json", TWO_HALLS | {"region": "other"})
    assert "other.json: this gateway serves region 'small'" in user.run("apply", other, status=2).stderr


def test_a_deployed_gateway_leaves_nodes_to_the_edges_and_names_a_refused_file(nats_server, user):
    port = free_port()
    (user.home / "token").write_text("the-admins-test-token\n")
    user.env |= {"SPANLOOM_NATS_URL": nats_server.url, "SPANLOOM_TOKEN": "the-admins-test-token"}
    user.env |= {"SPANLOOM_URL": f"http://127.0.0.1:{port}"}
    options = "--token-file", "token", "--port", port
    gateway = user.start("gateway", user.write("region.json", TWO_HALLS), *options)
    user.start("edge", "region.json", "--cluster", "b")
    user.submit(name="job", gpus=8)
    user.wait_for("job", "running")
    grown = user.write("grown.json", TWO_HALLS | {"clusters": [hall("a", 2), hall("b", 3)]})
    assert "Cluster b keeps the nodes that its edge reports" in user.run("apply", grown).stdout

    gateway.terminate()
    gateway.wait(up.PATIENCE_S)
    edited = user.write("edited.json", TWO_HALLS | {"tenants": TEAMS})
    assert re.search("edited.json: .*still has jobs", user.run("gateway", edited, *options, status=1).stderr)
