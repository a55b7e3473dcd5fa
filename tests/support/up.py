"""Runs the real `spanloom` command, as a user with a home folder of their own."""

import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.nats import free_port, nats_binary

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "deploy/examples"
PATIENCE_S = 120

_NODE = {"vendor": "nvidia", "model": "H100", "gpus": 8, "gpu_cores": 132, "hbm_gib": 80, "cpus": 64}
TWO_HALLS = {
    "region": "small",
    "profiles": {"node": _NODE | {"memory_gib": 512}},
    "clusters": [
        {"name": hall, "levels": [], "nodes": [{"names": f"{hall}[0-1]", "profile": "node"}]} for hall in "ab"
    ],
    "spine": [{"between": ["a", "b"], "gbps": 800, "latency_us": 50}],
}


def eventually(holds, every_s=0.1, patience_s=PATIENCE_S):
    deadline_s = time.monotonic() + patience_s
    while not (value := holds()):
        assert time.monotonic() < deadline_s, "it never came true"
        time.sleep(every_s)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class User:
    def __init__(self, home, command=(sys.executable, "-m", "spanloom")):
        self.home = home
        self._command = command
        self._started = []
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("SPANLOOM_", "XDG_"))}
        # With a server on PATH, the empty cache of this home never leads to a download.
        self.env |= {"HOME": str(home), "PATH": f"{nats_binary().parent}{os.pathsep}{os.environ['PATH']}"}

    def write(self, name, document):
        (self.home / name).write_text(json.dumps(document))
        return name

    def start(self, *arguments, stdout=subprocess.PIPE):
        pipes = {"stdout": stdout, "stderr": subprocess.PIPE, "text": True}
        command = [*self._command, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=self.home, env=self.env, start_new_session=True, **pipes)
        self._started.append(process)
        return process

    def run(self, *arguments, status=0):
        process = self.start(*arguments)
        stdout, stderr = process.communicate(timeout=PATIENCE_S)
        assert (process.returncode, "Traceback" in stderr) == (status, False), stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def up(self, *arguments, port=None):
        """Starts `spanloom up`, and returns the ready process, with its first line as `welcome`."""
        process = self.start("up", *arguments, "--port", port or free_port())
        assert select.select([process.stdout], [], [], PATIENCE_S)[0], "`up` never got ready"
        process.welcome = process.stdout.readline()
        assert process.welcome, process.stderr.read()
        return process

    def submit(self, **job):
        return self.json("submit", self.write("job.json", job))

    def wait_for(self, job, state):
        return eventually(lambda: (record := self.json("why", job)["job"])["state"] == state and record)

    def close(self):
        for process in reversed(self._started):
            with process:
                process.terminate()
