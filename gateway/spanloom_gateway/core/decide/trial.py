"""Tries changes on the real state and undoes them, which is far cheaper than a copy."""

from collections.abc import Callable
from functools import partial
from typing import Self

from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.topology.node import Node


class Trial:
    """An undo log. Everything done through it is undone when its `with` block ends."""

    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.roll_back(0)

    def savepoint(self) -> int:
        return len(self._undo)

    def roll_back(self, savepoint: int) -> None:
        while len(self._undo) > savepoint:
            self._undo.pop()()

    def take(self, footprint: Footprint) -> None:
        footprint.take()
        self._undo.append(footprint.release)

    def release(self, footprint: Footprint) -> None:
        footprint.release()
        self._undo.append(footprint.take)

    def exclude(self, node: Node) -> None:
        self._undo.append(partial(node.set_excluded, node.excluded))
        node.set_excluded(True)

    def charge(self, account: Account, amounts: Amounts, times: int = 1) -> None:
        if account.has_ceiling:  # no other decision reads what a tenant is charged
            account.charge(amounts, times)
            self._undo.append(partial(account.charge, amounts, -times))

    def add_active(self, account: Account, amounts: Amounts, times: int) -> None:
        account.add_active(amounts, times)
        self._undo.append(partial(account.add_active, amounts, -times))

    def vacate(self, attempt: Attempt) -> None:
        """Frees the gang's hardware, and takes its charge off its tenant."""
        self.release(attempt.footprint)
        self.charge(self._tenancy.accounts[attempt.job.tenant], attempt.charge, -1)

    def count_gang(self, attempt: Attempt, times: int) -> None:
        """Counts the gang in (1) or out (-1) of its tenant's share and floor."""
        self._tenancy.count_gang(attempt, times)
        self._undo.append(partial(self._tenancy.count_gang, attempt, -times))
