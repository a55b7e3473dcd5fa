"""A real gateway in the test's own event loop, and an edge whose messages the test chooses."""

import asyncio
import contextlib
import itertools
import json

import aiohttp
import msgspec
import nats

from spanloom_gateway.api.auth.authentication import AccessConfig
from spanloom_gateway.api.server import GatewaySettings, run_gateway
from spanloom_gateway.runtime.log.live import Retention
from spanloom_schemas.spec.region import Policy, RegionConfig
from spanloom_schemas.wire.assignments import Heartbeat
from spanloom_schemas.wire.pages import decode_page
from tests.support.log_builder import SUBJECTS, batch, inventory_report
from tests.support.nats import free_port

TOKEN = "a-test-token"
PATIENCE_S = 30


async def eventually(holds):
    async with asyncio.timeout(PATIENCE_S):
        while not (value := await holds()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return value


async def leads(gateway):
    return b"\nspanloom_gateway_leads 1.0" in await gateway.get("/metrics")


class RunningGateway:
    def __init__(self, nats_url, *, port=None, replicas=1, wait_for_edges=False, **policy):
        self.port = port or free_port()
        self.settings = {
            "nats_url": nats_url,
            "config": RegionConfig("west", ("a",), policy=Policy(**{"silent_after_s": 600} | policy)),
            "host": "127.0.0.1",
            "port": self.port,
            "config_written_s": 0,
            "access": AccessConfig(TOKEN),
            "tls": None,
            "retention": Retention(),
            "replicas": replicas,
            "wait_for_edges": wait_for_edges,
        }

    async def __aenter__(self):
        self.task = asyncio.create_task(run_gateway(GatewaySettings(**self.settings)))
        self.http = aiohttp.ClientSession(
            f"http://127.0.0.1:{self.port}", headers={"Authorization": f"Bearer {TOKEN}"}
        )
        try:
            await eventually(self._serves)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)
        await self.http.close()

    async def _serves(self):
        if self.task.done():
            self.task.result()
        with contextlib.suppress(aiohttp.ClientError):
            return (await self.call("GET", "/v1/audit/head"))[0] == 200

    async def call(self, method, path, body=None, **headers):
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        async with self.http.request(method, path, data=data, headers=headers) as response:
            content = await response.read()
            is_json = response.content_type in ("application/json", "application/problem+json")
            return response.status, json.loads(content) if is_json else content

    async def get(self, path):
        status, content = await self.call("GET", path)
        assert status == 200, content
        return content

    async def submit(self, name="j", headers=None, **spec):
        status, record = await self.call(
            "POST", "/v1/jobs", {"name": name, "gpus": 8} | spec, **headers or {}
        )
        assert status == 201, record
        return record["id"]

    async def export(self, query=""):
        return (await self.get(f"/v1/audit/export{query}")).splitlines()

    async def records(self):
        """The bodies of the records of decisions."""
        return [line["body"] for line in map(json.loads, await self.export()) if "hash" in line]

    async def events(self, kind):
        bodies = await self.records()
        return [event for body in bodies for event in body["events"] if event["type"] == f"{kind}.v1"]

    async def reach(self, sequence):
        async def applied():
            return (await self.get("/v1/audit/head"))["sequence"] >= sequence

        await eventually(applied)

    async def until_status(self, path, status):
        async def answers():
            return (await self.call("GET", path))[0] == status

        await eventually(answers)

    async def stopped(self):
        """Raises what stopped it."""
        await asyncio.wait_for(asyncio.shield(self.task), PATIENCE_S)


class Stall:
    """Stands before NATS, and holds everything back while `flowing` is clear. To NATS, that is a pause."""

    def __init__(self, port):
        self.port = port
        self.flowing = asyncio.Event()
        self.flowing.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"nats://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(self._carry(from_client, to_server), self._carry(from_server, to_client))

    async def _carry(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                await self.flowing.wait()
                writer.write(data)


class ScriptedEdge:
    """Speaks for cluster `a`."""

    def __init__(self, nats_url):
        self._url = nats_url
        self._counter = itertools.count(1)

    async def __aenter__(self):
        self.client = await nats.connect(self._url, allow_reconnect=False)
        self.jetstream = self.client.jetstream(timeout=PATIENCE_S)
        self._assignments = await self.client.subscribe(SUBJECTS.assignments("a"))
        await self.round_trip()
        return self

    async def __aexit__(self, *_):
        await self.client.close()

    async def round_trip(self):
        """Waits until the server has all that was sent. One flush is not enough: its ping can go first."""
        await self.client.flush(PATIENCE_S)
        await self.client.flush(PATIENCE_S)

    async def publish(self, data, subject=None):
        return (await self.jetstream.publish(subject or SUBJECTS.observations("a"), data)).seq

    async def observe(self, *events):
        return await self.publish(batch(*events, counter=next(self._counter)))

    async def report(self, nodes=2):
        return await self.observe(inventory_report("a", nodes))

    async def beat(self, version=None, reported=0, session="s"):
        heartbeat = msgspec.json.encode(Heartbeat(session, version, reported))
        await self.client.publish(SUBJECTS.heartbeats("a"), heartbeat)
        await self.round_trip()

    @contextlib.asynccontextmanager
    async def beating(self, **heartbeat):
        """Sends heartbeats until the block ends."""

        async def repeat():
            while not done.is_set():
                await self.beat(**heartbeat)
                await asyncio.sleep(0.1)

        done = asyncio.Event()
        task = asyncio.create_task(repeat())
        try:
            yield
        finally:
            done.set()
            await task

    async def assigned(self, wanted=lambda assignments: assignments.parts):
        while True:
            message = await self._assignments.next_msg(PATIENCE_S)
            if wanted(assignments := decode_page(message.data)):
                return assignments
