"""Lists objects, a page at a time."""

from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Generic, TypeVar

import msgspec

from spanloom_edge.backends.kubernetes.client.api import Api, ApiError, as_api_errors
from spanloom_edge.backends.kubernetes.client.objects import Json

T = TypeVar("T")

_PAGE = 500


class Page(msgspec.Struct, Generic[T]):
    metadata: Json
    items: list[T] | None = None


async def pages(api: Api, path: str, kind: type[Page[T]], **query: object) -> AsyncIterator[Page[T]]:
    more = ""
    while True:
        body = await api.get(path, limit=_PAGE, **{"continue": more}, **query)
        with as_api_errors():
            page = msgspec.json.decode(body, type=kind)
        yield page
        if not (more := page.metadata.get("continue", "")):
            return


async def list_all(api: Api, path: str, **query: object) -> list[Json]:
    """A kind that the server does not serve, as before DRA, has no objects."""
    try:
        return [item async for page in pages(api, path, Page[Json], **query) for item in page.items or ()]
    except ApiError as error:
        if error.status.code == HTTPStatus.NOT_FOUND:
            return []
        raise
