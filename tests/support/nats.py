"""A real nats-server on loopback, which a test can stop, kill and start again."""

import contextlib
import functools
import itertools
import os
import socket
import subprocess
import time
from pathlib import Path

from spanloom.local.nats_server import find_or_install

nats_binary = functools.cache(find_or_install)


# Below the ports that the kernel hands out, so that no connection takes one while its server is down.
# Each test process has a range of its own.
_FIRST_PORT = 12_000 + 2000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4)
_offsets = itertools.count(os.getpid() * 97)


def free_port():
    """Returns a port that is free now. It does not return one again soon, as it may not be bound yet."""
    while True:
        port = _FIRST_PORT + next(_offsets) % 2000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class NatsServer:
    """Keeps its port and its store from one start to the next."""

    def __init__(self, folder, settings="jetstream { sync_interval: always }"):
        self._settings = settings
        self.folder = Path(folder)
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self._process = None

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        config = self.folder / "nats.conf"
        config.write_text(f"listen: 127.0.0.1:{self.port}\n{self._settings}\n")
        log = self.folder / "nats.log"
        command = [nats_binary(), "--config", config, "--store_dir", self.folder, "--log", log]
        self._process = subprocess.Popen(command)
        deadline = time.monotonic() + 60
        while not self._greets():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"nats-server did not start: see {log}")
            time.sleep(0.02)

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait(timeout=60)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait(timeout=60)

    def send_signal(self, number):
        self._process.send_signal(number)

    def _greets(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                return connection.recv(4) == b"INFO"
        except OSError:
            return False
