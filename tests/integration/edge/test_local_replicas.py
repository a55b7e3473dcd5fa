"""Replicas as real processes: their ports, their readiness and their drain."""

import asyncio
import signal

import pytest

from spanloom_schemas.log.observations import ReadinessChanged
from spanloom_schemas.spec.job import Readiness
from spanloom_schemas.wire.assignments import Program, Serving, Step
from tests.support.edge_parts import gang
from tests.support.edge_processes import eventually
from tests.support.local_bench import Bench
from tests.support.serving import get, replica_command


@pytest.fixture
async def bench(tmp_path):
    made = Bench(tmp_path)
    async with made.backend:
        yield made


def start(bench, folder, job, nodes, path):
    serving = Serving("s", "chat", 1, {"http": 8000, "admin-api": 9000}, Readiness(path, "http", 0.1, 60, 2))
    program = Program(command=replica_command(), env={"VERSION": job, "FOLDER": str(folder)})
    bench.want(Step.HOLD, gang(nodes, program=program, serving=serving), job)
    bench.want(Step.RUN, job=job)


async def reported(bench, count):
    await eventually(lambda: len(bench.seen(ReadinessChanged)) >= count)
    return bench.seen(ReadinessChanged)


async def answer(endpoint):
    return await asyncio.to_thread(get, endpoint.address, endpoint.ports["http"])


async def test_replicas_of_one_service_each_get_ports_of_their_own(bench, tmp_path):
    start(bench, tmp_path, "wide", ["n0", "n1"], "/healthz")
    start(bench, tmp_path, "tcp", ["n2"], None)
    endpoints = {each.attempt.job: each.endpoint for each in await reported(bench, 2)}
    assert len({port for endpoint in endpoints.values() for port in endpoint.ports.values()}) == 4
    assert [await answer(endpoints[job]) for job in ("wide", "tcp")] == [(200, "wide"), (200, "tcp")]


async def test_a_replica_that_fails_its_check_is_unready_until_it_passes_again(bench, tmp_path):
    start(bench, tmp_path, "j", ["n0"], "/healthz")
    (first,) = await reported(bench, 1)
    (tmp_path / "sick").touch()
    await reported(bench, 2)
    (tmp_path / "sick").unlink()
    assert [each.endpoint for each in await reported(bench, 3)] == [first.endpoint, None, first.endpoint]


async def test_a_replica_serves_while_it_drains_and_then_gets_sigterm(bench, tmp_path):
    start(bench, tmp_path, "j", ["n0"], "/healthz")
    (ready,) = await reported(bench, 1)
    bench.want(Step.CHECKPOINT, seconds_left=60)
    assert await answer(ready.endpoint) == (200, "j")
    bench.want(Step.STOP)
    assert await bench.ending() == ("stopped", "", {0: -signal.SIGTERM})
