"""A real nats-server on loopback, which a test can stop, kill and start again."""

import functools
import socket
import subprocess
import time
from pathlib import Path

from spanloom.local.nats_server import find_or_install

nats_binary = functools.cache(find_or_install)


_given_ports = set()


def free_port():
    """Returns a port that is free now. It never returns one twice, as the first may not be bound yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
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
