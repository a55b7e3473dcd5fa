"""Counts a source's reads and failures, for the operator."""

import contextlib
import logging
from collections import Counter
from collections.abc import Collection, Iterator

from spanloom_edge.monitor.fetch import ReadError
from spanloom_schemas.errors import InputError
from spanloom_schemas.wire.monitor import ReadFailure, SourceView

_log = logging.getLogger(__name__)

_LONGEST_ERROR = 400


class Tally:
    def __init__(self, cluster: str, name: str) -> None:
        self.name = name
        self._cluster = cluster
        self._reads = 0
        self._failures = Counter[ReadFailure]()
        self._failing: set[str | None] = set()
        self._last_error: str | None = None

    @contextlib.contextmanager
    def reading(self, node: str | None = None) -> Iterator[None]:
        """Counts the block as one read. Its failure goes no further."""
        try:
            yield
        except ReadError as error:
            self._fail(node, error.kind, str(error))
        except InputError as error:
            self._fail(node, "malformed", str(error))
        else:
            self._failing.discard(node)
        self._reads += 1

    def keep_only(self, nodes: Collection[str | None]) -> None:
        self._failing.intersection_update(nodes)

    def view(self) -> SourceView:
        failures, failing = dict(self._failures), len(self._failing)
        return SourceView(self._cluster, self.name, self._reads, failures, failing, self._last_error)

    def _fail(self, node: str | None, kind: ReadFailure, cause: str) -> None:
        self._last_error = (f"{node}: {cause}" if node else cause)[:_LONGEST_ERROR]
        if not self._failing:
            _log.warning("edge %s cannot read %s: %s", self._cluster, self.name, self._last_error)
        self._failing.add(node)
        self._failures[kind] += 1
