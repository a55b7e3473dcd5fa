"""A watch against an API server that is in trouble. The pauses are noted, and not waited out."""

import asyncio
import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes_asyncio import client

from spanloom_edge.backends.kubernetes.client import api, informer


class OutOfAnswersError(Exception):
    pass


async def watched(monkeypatch, *answers):
    """Returns how many lists the informer made while its watches got these answers, and its pauses."""
    lists, pauses_s, waiting = [], [], list(answers)

    async def handle(request):
        if "watch" in request.query:
            return waiting.pop(0)
        lists.append(request)
        return web.json_response({"metadata": {"resourceVersion": "1"}, "items": []})

    class Clock:
        Event = asyncio.Event

        @staticmethod
        async def sleep(seconds):
            pauses_s.append(seconds)
            if not waiting:
                raise OutOfAnswersError

    for module in (api, informer):
        monkeypatch.setattr(module, "asyncio", Clock)
    app = web.Application()
    app.router.add_get("/pods", handle)
    async with (
        TestServer(app) as server,
        client.ApiClient(client.Configuration(str(server.make_url("")))) as raw,
    ):
        with contextlib.suppress(OutOfAnswersError):
            await informer.Informer(api.Api(raw), "/pods", bytes, print).run()
    return len(lists), pauses_s


def failure(code, **details):
    return web.json_response({"message": "no", "details": details}, status=code)


async def test_a_failing_watch_backs_off_with_jitter_and_does_not_list_again(monkeypatch):
    lists, pauses_s = await watched(monkeypatch, *(failure(503) for _ in range(9)))
    assert lists == 1
    assert pauses_s[0] <= 0.8
    assert all(15 <= pause_s <= 30 for pause_s in pauses_s[6:])
    assert len(set(pauses_s)) == 9


async def test_a_throttled_watch_waits_as_long_as_it_is_told_to(monkeypatch):
    throttled = (
        web.Response(status=429, text="Too many requests", headers={"Retry-After": "40"}) for _ in range(6)
    )
    lists, pauses_s = await watched(monkeypatch, *throttled)
    assert (lists, len(pauses_s), min(pauses_s) >= 40) == (1, 6, True)


@pytest.mark.parametrize(("code", "causes"), [(410, []), (504, [{"reason": "ResourceVersionTooLarge"}])])
async def test_a_refused_version_leads_to_a_new_list(monkeypatch, code, causes):
    assert (await watched(monkeypatch, failure(code, causes=causes), failure(500)))[0] == 2
