import asyncio
import gc
import os
import signal
import socket
import time
import weakref

import psutil
import pytest

from spanloom_gateway.runtime.process import garbage
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_gateway.runtime.process.forks import run_in_fork


async def test_work_sees_the_moment_of_the_fork_and_changes_nothing():
    jobs = ["a"]

    def work():
        time.sleep(0.05)
        jobs.append("by the copy")
        return jobs

    asyncio.get_running_loop().call_soon(jobs.append, "later")
    assert await run_in_fork(work) == ["a", "by the copy"]
    assert jobs == ["a", "later"]


async def test_an_answer_larger_than_a_socket_holds_comes_whole():
    data = os.urandom(3_000_000)
    assert await run_in_fork(lambda: data) == data


async def test_the_copy_holds_none_of_the_gateways_sockets():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(GatewayError, match="Bad file"):
        await run_in_fork(listener.getsockname)


async def test_a_copy_that_is_killed_is_an_error():
    with pytest.raises(GatewayError, match="gave no answer"):
        await run_in_fork(lambda: os.kill(os.getpid(), signal.SIGKILL))


async def test_cancelling_leaves_no_process():
    before = set(psutil.Process().children())
    task = asyncio.create_task(run_in_fork(lambda: time.sleep(600)))
    await asyncio.sleep(0)
    (copy,) = set(psutil.Process().children()) - before
    task.cancel()
    await asyncio.wait([task])
    assert not copy.is_running()


class _Cycle:
    def __init__(self, ballast):
        self.own, self.ballast = self, [[] for _ in range(ballast)]


async def test_cycles_that_die_frozen_are_collected_once_they_are_many(monkeypatch):
    monkeypatch.setattr(garbage, "_LOOK_EVERY_S", 0.01)

    async def service():
        cycle = _Cycle(ballast=gc.get_freeze_count())
        gone = weakref.ref(cycle)
        del cycle
        gc.collect()
        assert gone() is not None
        async with asyncio.timeout(60):
            while gone() is not None:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    await garbage.with_short_gc_pauses(service())
    assert gc.get_freeze_count() == 0
