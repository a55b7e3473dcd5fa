"""Lets a job's ranks agree on the step at which they stop."""

import os
import sys
from collections.abc import Callable
from typing import Any, Protocol


class Ranks(Protocol):
    listens: bool
    reports: bool

    def any_requested(self, requested: bool) -> bool:
        """Returns whether any rank has seen the request. All ranks get the same answer at the same call."""

    def barrier(self) -> None:
        """Returns once every rank has called it."""

    def close(self) -> None: ...


def find_ranks(agree: Callable[[bool], bool] | None) -> Ranks:
    if agree:
        return _CallbackRanks(agree)
    # Never imported here: a job that uses it has done so already.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return _TorchRanks(sys.modules["torch"])
    if _has_peers():  # the first to acknowledge would have the others killed while they save
        raise RuntimeError(
            "this job's ranks cannot agree on a step: "
            "call torch.distributed.init_process_group first, or give Checkpoints an `agree`"
        )
    return _CallbackRanks(bool)


def _has_peers() -> bool:
    """Returns whether other processes share the job. WORLD_SIZE alone counts GPUs, and one may drive all."""
    is_one_of_many_ranks = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return is_one_of_many_ranks or os.environ.get("PET_NNODES", "1") != "1"


class _CallbackRanks:
    listens = reports = True

    def __init__(self, agree: Callable[[bool], bool]) -> None:
        self._agree = agree

    def any_requested(self, requested: bool) -> bool:
        return bool(self._agree(requested))

    def barrier(self) -> None:
        self._agree(True)

    def close(self) -> None:
        pass


class _TorchRanks:
    """Agrees over torch.distributed. Each call starts a vote and reads the last, so a step never waits."""

    def __init__(self, torch: Any) -> None:
        self._distributed = torch.distributed
        # A group of its own, or votes would be interleaved with the job's collectives.
        self._group = self._distributed.new_group(backend="gloo")
        self._flag = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._vote: Any = None
        self.listens = os.environ.get("LOCAL_RANK", "0") == "0"  # one connection for each worker
        self.reports = self._distributed.get_rank() == 0

    def any_requested(self, requested: bool) -> bool:
        self._finish_vote()
        if self._flag.item():
            return True
        self._flag.fill_(requested)
        self._vote = self._distributed.all_reduce(self._flag, group=self._group, async_op=True)
        return False

    def barrier(self) -> None:
        self._finish_vote()
        self._distributed.barrier(self._group)

    def close(self) -> None:
        self._finish_vote()
        if self._distributed.is_initialized():
            self._distributed.destroy_process_group(self._group)

    def _finish_vote(self) -> None:
        if self._vote is not None:
            self._vote.wait()
            self._vote = None
