"""Lets one test speak to either client."""

import asyncio
import contextlib
import contextvars
import inspect

from spanloom import AsyncClient, Client

_END = object()


class _Blocked:
    """Wraps an AsyncClient in the blocking Client's interface."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        def method(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return self._items(result) if inspect.isasyncgen(result) else self._run(result)

        return method

    def _run(self, coroutine):
        return self._runner.run(coroutine, context=contextvars.copy_context())

    def _items(self, generator):
        async def step():
            return await anext(generator, _END)

        while (item := self._run(step())) is not _END:
            yield item


@contextlib.contextmanager
def client_of(kind, *arguments, **options):
    if kind == "blocking":
        yield Client(*arguments, **options)
        return
    with asyncio.Runner() as runner:
        client = AsyncClient(*arguments, **options)
        try:
            yield _Blocked(client, runner)
        finally:
            runner.run(client.aclose())
