import asyncio
import gc
import os
import signal
import socket
import subprocess
import sys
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


def test_a_copy_ends_with_a_gateway_that_is_killed():
    script = """
import time
from spanloom_gateway.runtime.process.forks import Fork
fork = Fork()
if fork.is_child:
    print("forked", flush=True)
time.sleep(120)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as gateway:
        assert gateway.stdout.readline() == b"forked\n"
        gateway.kill()
        assert gateway.communicate(timeout=60)[0] == b""  # the output ends only once the copy has closed it


class _Cycle:
    def __init__(self, ballast):
        self.itself, self.ballast = self, [[] for _ in range(ballast)]


async def test_cycles_that_die_old_are_collected_once_they_are_many(monkeypatch):
    monkeypatch.setattr(garbage, "_CHECK_EVERY_S", 0.01)

    async def service():
        cycle = _Cycle(ballast=len(gc.get_objects()))
        gone = weakref.ref(cycle)
        del cycle
        _Cycle(ballast=200_000)  # enough to set off many automatic collections
        assert gone() is not None
        async with asyncio.timeout(60):
            while gone() is not None:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    thresholds = gc.get_threshold()
    await garbage.with_short_gc_pauses(service())
    assert gc.get_threshold() == thresholds


def test_automatic_collections_visit_few_objects_however_many_are_alive():
    visited = []

    def count(phase, info):
        if phase == "start":
            visited.append(sum(len(gc.get_objects(age)) for age in range(info["generation"] + 1)))

    gc.collect(1)
    with garbage.short_gc_pauses():
        gc.callbacks.append(count)
        try:
            _Cycle(ballast=500_000)
        finally:
            gc.callbacks.remove(count)
    assert 0 < max(visited) < 25_000
