"""Short ways to write switches, and a fabric controller that keeps the driver's contract or fails on cue."""

import asyncio
from collections import Counter

from aiohttp import web

from spanloom_schemas.spec.region import Switch
from tests.support.nats import free_port


def switch(ports, **keys):
    """`switch({"a": 2, "b": 2})`: ports of 100 Gb/s, which take 10 s to set."""
    return Switch(**{"name": "ocs", "ports": ports, "port_gbps": 100, "reconfigure_s": 10} | keys)


def circuits(state):
    """How many the log wants between each two ends, as `{"a b": 2}`."""
    return dict(Counter(" ".join(circuit.between) for circuit in state.fabric.circuits))


class Controller:
    """`mood` is `well`, `busy` (it is never done), `mute` (it never answers) or `broken`."""

    TOKEN = "the-controllers-token"

    def __init__(self):
        self.mood = "well"
        self.wanted = None
        self.applied = {"incarnation": 0, "version": 0, "circuits": [], "partitions": []}
        self.requests = 0
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    async def __aenter__(self):
        app = web.Application()
        app.router.add_put("/v1/fabrics/{region}", self._put)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _put(self, request):
        self.requests += 1
        if request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return web.Response(status=401, text="who are you?")
        body = await request.json()
        if self.wanted and (body["log"] != self.wanted["log"] or _order(body) < _order(self.wanted)):
            return web.Response(status=409, text="that is not the newest")
        self.wanted = body
        if self.mood == "mute":
            await asyncio.Event().wait()
        if self.mood == "broken":
            self.applied |= {"circuits": body["circuits"][:1]}  # it got part of the way
            return web.Response(status=500, text="mirror 7 is stuck")
        if self.mood == "well":
            self.applied = dict(body)
        is_same_history = self.applied["incarnation"] == body["incarnation"]
        return web.json_response({"applied": self.applied["version"] if is_same_history else 0})


def _order(body):
    return body["incarnation"], body["version"]
