"""Caches the objects of one kind, and keeps them current by list and watch."""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from spanloom_edge.backends.kubernetes.client.api import (
    Api,
    ApiError,
    Page,
    Status,
    as_api_errors,
    decode_reply,
    pages,
    pause_after,
)
from spanloom_edge.backends.kubernetes.client.objects import Key

T = TypeVar("T")

_log = logging.getLogger(__name__)

_WATCH_S = 300
_QUIET_S = 90  # bookmarks come every minute, so a watch as quiet as this is probably dead
_NOT_SERVED_RETRY_S = 60


class _Metadata(Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Head(Struct):
    metadata: _Metadata


class _Event(Struct):
    type: str
    object: Raw


class Informer(Generic[T]):
    """Calls `on_change` with the key, the old object and the new one, where None means absent."""

    def __init__(
        self,
        api: Api,
        path: str,
        decode: Callable[[Raw], T],
        on_change: Callable[[Key, T | None, T | None], None],
    ) -> None:
        self._api, self._path, self._decode, self._on_change = api, path, decode, on_change
        self.items: dict[Key, T] = {}
        self.synced = asyncio.Event()
        self._version: str | None = None  # None: it must list

    async def run(self) -> None:
        """Lists and watches until cancelled."""
        failures = 0
        while True:
            began_at, status = self._version, Status()
            try:
                if self._version is None:
                    await self._list()
                    began_at = self._version
                await self._watch()
            except ApiError as error:
                status = error.status
            if self._version != began_at:
                failures = 0
                if not status.message:
                    continue  # the server ends every watch in time, and one that lags in a burst
            if _refuses_version(status):
                self._version = None
            if status.code == HTTPStatus.NOT_FOUND:  # a cluster without DRA
                self.synced.set()
                await asyncio.sleep(_NOT_SERVED_RETRY_S)
                continue
            if status.message:
                _log.warning(
                    "cannot watch %s (%d), and keeps trying: %s", self._path, status.code, status.message
                )
            await asyncio.sleep(pause_after(status, failures))
            failures += 1

    async def _list(self) -> None:
        unseen = set(self.items)
        async for page in pages(self._api, self._path, Page[Raw]):
            with as_api_errors():
                for item in page.items or ():
                    metadata = msgspec.json.decode(item, type=_Head).metadata
                    unseen.discard((metadata.namespace, metadata.name))
                    self._put((metadata.namespace, metadata.name), self._decode(item))
        for key in unseen:  # deleted while nothing watched
            self._put(key, None)
        self._version = page.metadata["resourceVersion"]
        self.synced.set()

    async def _watch(self) -> None:
        response = await self._api.stream(
            self._path,
            _QUIET_S,
            watch="true",
            allowWatchBookmarks="true",
            resourceVersion=self._version,
            timeoutSeconds=_WATCH_S,
        )
        with as_api_errors():
            async with response:
                async for line in response.content:
                    self._apply(decode_reply(line, _Event))

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":  # inside an HTTP 200
            raise ApiError(msgspec.json.decode(event.object, type=Status))
        metadata = msgspec.json.decode(event.object, type=_Head).metadata
        if event.type != "BOOKMARK":
            value = None if event.type == "DELETED" else self._decode(event.object)
            self._put((metadata.namespace, metadata.name), value)
        self._version = metadata.resource_version

    def _put(self, key: Key, new: T | None) -> None:
        old = self.items.pop(key, None)
        if new is not None:
            self.items[key] = new
        if new != old:
            self._on_change(key, old, new)


def _refuses_version(status: Status) -> bool:
    """Returns whether a watch cannot resume: its version is too old, or too new for a restored server."""
    is_too_new = any(cause.reason == "ResourceVersionTooLarge" for cause in status.details.causes)
    return is_too_new or status.code in (HTTPStatus.GONE, HTTPStatus.NOT_FOUND)
