"""Lets a fork finish a long round, while the gateway goes on answering from the state before it.

The fork is made in the middle of the round. It carries on from there, and the gateway rolls its own trial
back. The record and the leader's memory come out just as if the gateway had decided.
"""

import io
import logging
import pickle
import traceback
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any, TypeVar
from weakref import WeakSet

from spanloom_gateway.core import effort
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.record import Proposal
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.queue import Bucket, Request
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_gateway.runtime.process.forks import Fork
from spanloom_schemas.log.gang import AttemptId

T = TypeVar("T")

# Then the gateway runs the round itself. If it hangs too, its watchdog says where, and a standby takes over.
_TIMEOUT_S = 60

_logger = logging.getLogger(__name__)


class LongRounds:
    """Builds one record at a time, in a fork if that takes long."""

    def __init__(self) -> None:
        self._fork: Fork | None = None
        self._may_fork = True

    def begin(
        self,
        state: RegionState,
        memory: LeaderMemory,
        next_record: Callable[[Iterable[T]], Proposal],
        commands: Iterable[T],
    ) -> Proposal | None:
        """Returns None if the work has gone to a fork. The state must then not change until `finish`."""
        self._fork = None
        try:
            with effort.Limit(self._hand_over):
                # The gateway would not know of a command that only the fork has taken.
                proposal = next_record(takewhile(lambda _: self._fork is None, commands))
        except effort.TooLong:
            return None
        except BaseException:
            if self._fork and self._fork.is_child:
                self._fork.fail()
            raise
        if self._fork and not self._fork.is_child:
            raise GatewayError("a round could not be rolled back") from proposal.round_error
        if self._fork:
            self._fork.answer(lambda: _dump(state, (proposal, vars(memory))))
        return proposal

    async def finish(self, state: RegionState, memory: LeaderMemory) -> Proposal:
        """Returns the fork's proposal. If the fork was lost, it is empty, and the round is due again."""
        assert self._fork is not None
        proposal: Proposal
        try:
            proposal, remembered = _Unpickler(state, await self._fork.result(_TIMEOUT_S)).load()
        except GatewayError as error:
            _logger.warning("the gateway decides a long round itself, because %s", error)
            self._may_fork = False
            # What half a round has left in the memory may rest on placements that were never recorded.
            fresh = LeaderMemory(is_winding_down=memory.is_winding_down)
            fresh.next_round_s = 0
            proposal, remembered = Proposal(), vars(fresh)
        vars(memory).update(remembered)
        return proposal

    def _hand_over(self) -> None:
        if not self._may_fork:
            self._may_fork = True
            return
        try:
            self._fork = Fork()
        except OSError as error:
            _logger.warning("the gateway decides a long round itself, because it cannot fork: %s", error)
            return
        if not self._fork.is_child:
            raise effort.TooLong


def _numbered(state: RegionState) -> list[object]:
    """Lists the parts of the state that have no id, in an order on which the gateway and its fork agree."""
    queue = state.queue
    return [
        state.tenancy,
        *state.accounts.values(),
        *(request for requests in queue.requests_by_class.values() for request in requests.values()),
        *(bucket for buckets in queue.by_leaf.values() for bucket in buckets),
    ]


class _Gone:
    """Stands for what the memory names and the state no longer has. It equals nothing."""


def _dump(state: RegionState, value: object) -> bytes:
    _Pickler(state, file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Writes a reference in place of each part of the state, which is compared by identity."""

    def __init__(self, state: RegionState, file: io.BytesIO) -> None:
        super().__init__(file)
        self._state = state
        self._numbers = {id(each): number for number, each in enumerate(_numbered(state))}

    def persistent_id(self, value: object) -> object:
        if type(value) not in (Job, Attempt, Tenancy, Account, Request, Bucket):
            return None
        if isinstance(value, Job | Attempt):
            table: dict[Any, Any] = self._state.jobs if isinstance(value, Job) else self._state.attempts
            key = value.id
            return key if table.get(key) is value else ()
        return self._numbers.get(id(value), ())

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, WeakSet):
            return WeakSet, (list(value),)
        if isinstance(value, RefusedError):
            return RefusedError, (value.reason.code, value.reason.message)
        if isinstance(value, Exception):  # whose traceback would be lost
            return RuntimeError, ("".join(["in a fork:\n", *traceback.format_exception(value)]),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, state: RegionState, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._state = state
        self._numbered = _numbered(state)

    def persistent_load(self, reference: object) -> object:
        match reference:
            case AttemptId():
                return self._state.attempts[reference]
            case str():
                return self._state.jobs[reference]
            case int():
                return self._numbered[reference]
        return _Gone()
