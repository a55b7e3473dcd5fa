"""Loopback ports at which gangs' workers meet, and at which replicas take requests."""

import contextlib
import socket
from collections import defaultdict

from spanloom_edge.runtime.checkpoints import LOOPBACK
from spanloom_schemas.log.gang import AttemptId


class Ports:
    """A port stays bound until its gang starts, and is offered to no other gang until it ends."""

    def __init__(self) -> None:
        self._holders: dict[int, AttemptId] = {}
        self._bound: defaultdict[AttemptId, list[socket.socket]] = defaultdict(list)

    def reserve(self, attempt: AttemptId) -> int:
        """Raises OSError if the machine has none to give."""
        # The kernel cannot know of a gang that has yet to bind its port. A probe that lands on such a port
        # stays open meanwhile, so each is met at most once.
        with contextlib.ExitStack() as probes:
            while True:
                probe = probes.enter_context(socket.socket())
                probe.bind((LOOPBACK, 0))
                port: int = probe.getsockname()[1]
                if port not in self._holders:
                    self._bound[attempt].append(probe.dup())
                    self._holders[port] = attempt
                    return port

    def hand_over(self, attempt: AttemptId) -> None:
        for bound in self._bound.pop(attempt, ()):
            bound.close()

    def release(self, attempt: AttemptId) -> None:
        self.hand_over(attempt)
        self._holders = {port: holder for port, holder in self._holders.items() if holder != attempt}
