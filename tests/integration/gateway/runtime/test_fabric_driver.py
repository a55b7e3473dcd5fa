"""A real gateway and a controller that keeps the fabric driver's contract, fails or stalls."""

import asyncio

import pytest
from msgspec.structs import replace

from spanloom_gateway.runtime import circuits
from spanloom_schemas.spec.region import KeyRange
from spanloom_schemas.wire.fabric_driver import DesiredFabric, DriverAddress
from tests.support.running_gateway import RunningGateway, ScriptedEdge, eventually
from tests.support.switches import Controller
from tests.support.up import TWO_HALLS

SWITCHED = {key: value for key, value in TWO_HALLS.items() if key != "spine"} | {
    "switches": [{"name": "ocs", "ports": {"a": 2, "b": 2}, "port_gbps": 400, "reconfigure_s": 0.2}],
    "partition_keys": {"first": 256, "last": 511},
    "policy": {"hold_timeout_s": 600},
}


def gateway_with(nats_url, controller, **policy):
    gateway = RunningGateway(nats_url, **policy)
    gateway.settings["config"] = replace(gateway.settings["config"], partition_keys=KeyRange(256, 511))
    gateway.settings["fabric_driver"] = controller and DriverAddress(controller.url, controller.TOKEN)
    return gateway


async def until(holds):
    async def held():
        return holds()

    return await eventually(held)


async def test_a_users_spanning_slice_gets_circuits_and_a_key_and_a_failing_driver_leaves_none(user):
    def run(*arguments):
        return asyncio.to_thread(user.json, *arguments)

    async with Controller() as controller:
        (user.home / "token").write_text(f"{controller.TOKEN}\n")
        driver = ("--fabric-driver", controller.url, "--fabric-token-file", "token")
        await asyncio.to_thread(user.up, user.write("region.json", SWITCHED), "--data", "data", *driver)

        controller.mood = "broken"
        job = {"name": "wide", "kind": "slice", "gpus": 24, "spine_gbps": 800}
        record = await run("submit", user.write("slice.json", job))
        await until(lambda: controller.wanted and controller.wanted["version"] > 2)
        assert (await run("why", "wide"))["job"]["runs"] == []
        controller.mood = "well"
        await asyncio.to_thread(user.wait_for, "wide", "running")
        assert controller.applied["circuits"] == [
            {"switch": "ocs", "between": ["a", "b"], "ports": [port, port]} for port in (0, 1)
        ]
        (partition,) = controller.applied["partitions"]
        assert (partition["slice"], partition["key"]) == (record["id"], 256)
        assert sum(len(members["nodes"]) for members in partition["members"]) == 3
        assert (await run("status"))["fabric"]["switches"][0]["free_ports"] == {"a": 0, "b": 0}

        await run("cancel", "wide")
        await until(lambda: not (controller.applied["circuits"] or controller.applied["partitions"]))


@pytest.mark.parametrize(
    ("mood", "code", "cause"),
    [
        ("broken", "fabric_failed", "it answered 500: 'mirror 7 is stuck'"),
        ("mute", "fabric_failed", "no answer"),
        ("busy", "fabric_timeout", "waiting for partition 0x0100"),
        (None, "fabric_failed", "start the gateway with --fabric-driver"),
    ],
)
async def test_a_driver_that_fails_or_stalls_aborts_the_start(nats_server, monkeypatch, mood, code, cause):
    monkeypatch.setattr(circuits, "_DRIVER_TIMEOUT_S", 0.2 if mood == "mute" else 30)
    monkeypatch.setattr(circuits, "_RETRY_AFTER_S", 0.02)
    async with Controller() as controller:
        controller.mood = mood
        started = gateway_with(
            nats_server.url, mood and controller, hold_timeout_s=1 if mood == "busy" else 600
        )
        async with started as gateway, ScriptedEdge(nats_server.url) as edge:
            await edge.report()
            job = await gateway.submit(kind="slice")
            reason = (await eventually(lambda: gateway.events("gang.aborted")))[0]["reason"]
            assert (reason["code"], cause in reason["message"]) == (code, True)
            await gateway.call("DELETE", f"/v1/jobs/{job}")
            await eventually(lambda: gateway.events("partition.removed"))
            assert not await gateway.events("gang.committed")
            if mood:
                controller.mood = "well"
                await eventually(lambda: gateway.events("fabric.confirmed"))
                await until(lambda: controller.applied["partitions"] == [])


async def test_a_restarted_gateway_finishes_the_change_and_the_old_ones_request_is_refused(nats_server):
    async with Controller() as controller, ScriptedEdge(nats_server.url) as edge:
        controller.mood = "busy"
        async with gateway_with(nats_server.url, controller) as gateway:
            await edge.report()
            await gateway.submit("one", kind="slice")
            late = dict(await until(lambda: controller.wanted))
        controller.mood = "well"
        async with gateway_with(nats_server.url, controller) as gateway:
            await eventually(lambda: gateway.events("fabric.confirmed"))
            assert controller.applied == late
            await gateway.submit("two", kind="slice")
            await until(lambda: len(controller.applied["partitions"]) == 2)
        deposed = circuits.choose_driver(gateway.settings["fabric_driver"], None, is_local=False)
        with pytest.raises(circuits.DriverError, match="409"):
            await deposed(DesiredFabric(**late))
        assert [partition["key"] for partition in controller.applied["partitions"]] == [256, 257]
