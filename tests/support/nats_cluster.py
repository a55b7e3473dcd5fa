"""Three real nats-servers on loopback, and a front for them that a test can cut."""

import asyncio
import contextlib
import itertools
import select
import shutil
import socket
import subprocess
import threading

import nats

from tests.support.nats import NatsServer, free_port, nats_binary
from tests.support.up import eventually

_CONFIG = """
server_name: {name}
listen: 127.0.0.1:{port}
jetstream {{ sync_interval: always }}
cluster {{ name: test, listen: 127.0.0.1:{route_port}, routes: [{routes}], no_advertise: true }}
"""


class _Member(NatsServer):
    def join(self, route_port, route_ports):
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in route_ports)
        self.folder.mkdir(parents=True)
        config, log = self.folder / "nats.conf", self.folder / "nats.log"
        config.write_text(
            _CONFIG.format(name=self.folder.name, port=self.port, route_port=route_port, routes=routes)
        )
        self._process = subprocess.Popen([nats_binary(), "-c", config, "-sd", self.folder, "--log", log])
        eventually(self._greets)


class NatsCluster:
    def __init__(self, folder):
        self.servers = {name: _Member(folder / name) for name in ("n0", "n1", "n2")}
        self._route_ports = {name: free_port() for name in self.servers}

    def start_one(self, name):
        self.servers[name].join(self._route_ports[name], self._route_ports.values())

    def start(self):
        """New 2.10 servers now and then never form a cluster, and are then started afresh."""
        for _ in range(4):
            for name in self.servers:
                self.start_one(name)
            with contextlib.suppress(AssertionError):
                return eventually(lambda: self._ask(_can_place_three_copies), patience_s=30)
            self.kill()
            for server in self.servers.values():
                shutil.rmtree(server.folder)
        raise AssertionError("the servers did not form a cluster")

    def stream_leader(self, stream):
        async def leader(jetstream):
            return (await jetstream.stream_info(stream)).cluster.leader

        return self.servers[eventually(lambda: self._ask(leader))]

    def kill(self):
        for server in self.servers.values():
            server.kill()

    def _ask(self, question):
        async def ask():
            urls = [server.url for server in self.servers.values()]
            async with await nats.connect(urls) as client:
                with contextlib.suppress(nats.errors.Error):
                    return await question(client.jetstream(timeout=1))

        return asyncio.run(ask())


async def _can_place_three_copies(jetstream):
    await jetstream.add_stream(name="ready", subjects=["ready"], num_replicas=3)
    return True


class Front:
    """One address for several servers, as a Kubernetes Service is. Each connection goes to the next."""

    def __init__(self, ports):
        self._ports = itertools.cycle(ports)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_cut = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.is_cut = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=(client, next(self._ports)), daemon=True).start()

    def _carry(self, client, port):
        with client, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
            other = {client: server, server: client}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self.is_cut:
                for end in select.select(list(other), [], [], 0.1)[0]:
                    if not (data := end.recv(65536)):
                        return
                    other[end].sendall(data)
