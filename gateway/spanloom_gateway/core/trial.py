"""Tries changes on the real state and undoes them, which is far cheaper than a copy."""

from collections.abc import Callable
from functools import partial
from typing import Self

from spanloom_gateway.core.fairness.accounts import Account
from spanloom_gateway.core.fairness.resources import Amounts
from spanloom_gateway.core.fairness.tenancy import Tenancy
from spanloom_gateway.core.job import Attempt
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.topology.node import Node


class Trial:
    """Everything done through a trial is undone when its `with` block ends."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._undo:
            self._undo.pop()()

    def take(self, footprint: Footprint) -> None:
        footprint.take()
        self._undo.append(footprint.release)

    def release(self, footprint: Footprint) -> None:
        footprint.release()
        self._undo.append(footprint.take)

    def shun(self, node: Node) -> None:
        node.set_excluded(True)
        self._undo.append(partial(node.set_excluded, False))

    def charge(self, account: Account, amounts: Amounts, times: int = 1) -> None:
        account.charge(amounts, times)
        self._undo.append(partial(account.charge, amounts, -times))

    def join(self, tenancy: Tenancy, attempt: Attempt) -> None:
        tenancy.count(attempt, 1)
        self._undo.append(partial(tenancy.count, attempt, -1))

    def leave(self, tenancy: Tenancy, attempt: Attempt) -> None:
        tenancy.count(attempt, -1)
        self._undo.append(partial(tenancy.count, attempt, 1))
