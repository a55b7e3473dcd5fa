"""Lets a reader find what has changed in the state since it last looked, without writing to the state."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Generic, TypeVar

_MAX_ENTRIES = 4096

K = TypeVar("K")


class Journal(Generic[K]):
    """The latest changes to the members of one table, in order."""

    def __init__(self) -> None:
        self.version = 0
        self._entries: deque[K] = deque(maxlen=_MAX_ENTRIES)

    def add(self, key: K) -> None:
        self.version += 1
        self._entries.append(key)

    def add_all(self) -> None:
        self.version += 1
        self._entries.clear()

    def since(self, version: int, everything: Callable[[], Iterable[K]]) -> Iterable[K]:
        """Returns what has changed after that version, or `everything` if the journal no longer knows."""
        count = self.version - version
        return everything() if count > len(self._entries) else [*islice(reversed(self._entries), count)][::-1]
