"""Programs for real workers to run, and ways to watch them."""

import asyncio
import sys

import psutil

from spanloom_schemas.wire.assignments import Program

_PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
rank = int(os.environ["NODE_RANK"])
def say(name, value=""):
    pathlib.Path(f"{name}.tmp{rank}").write_text(str(value))
    os.rename(f"{name}.tmp{rank}", name)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""

# Leaves one child in its own group, and a grandchild in a session of its own, as torchrun does.
FAMILY = """
child = subprocess.Popen(["sleep", "300"])
away = subprocess.Popen(["sh", "-c", "sleep 300 & echo $!; wait"], start_new_session=True, stdout=-1)
say(f"family{rank}", [os.getpid(), child.pid, away.pid, int(away.stdout.readline())])
"""


def python(script, **env):
    return Program(command=(sys.executable, "-S", "-c", _PRELUDE + script), env=env)


async def eventually(holds):
    async with asyncio.timeout(60):
        while not (value := holds()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value


async def said(path):
    await eventually(path.exists)
    return path.read_text()


def alive(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, pids))
