"""A job's side of the checkpoint handshake."""

import contextlib
import os
from collections.abc import Callable
from types import TracebackType
from typing import Self

from spanloom_job._ranks import Ranks, find_ranks
from spanloom_job._steps import note_loop
from spanloom_job._url import Listener, Reporter

_OPERATORS_URL = "/checkpoint/operator."  # only pods that an operator created have this in their URL


class Checkpoints:
    """One rank's side of the checkpoint handshake. Outside Spanloom it does nothing.

    Every rank enters it, after `init_process_group` if the job uses torch.distributed. A job whose ranks
    meet some other way gives `agree`: a collective that returns whether any rank passed True.
    """

    def __init__(self, *, agree: Callable[[bool], bool] | None = None) -> None:
        self._agree = agree
        self._ranks: Ranks | None = None
        self._listener: Listener | None = None
        self._reporter: Reporter | None = None
        self._requested = False
        self._has_operator = False

    def __enter__(self) -> Self:
        if url := os.environ.get("SPANLOOM_CHECKPOINT_URL"):
            self._has_operator = _OPERATORS_URL in url
            ranks = self._ranks = find_ranks(self._agree)
            self._listener = Listener(url) if ranks.listens else None
            self._reporter = Reporter(url) if ranks.reports else None
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._listener:
            self._listener.close()
        if self._reporter:
            self._reporter.close()
        if self._ranks and error is None:  # after an error, the other ranks may never come
            self._ranks.close()

    @property
    def resume_from(self) -> str | None:
        """The last path that an earlier run of this job reported."""
        return os.environ.get("SPANLOOM_RESUME_FROM") or None

    def requested(self) -> bool:
        """Returns whether to save and stop. Call it once a step on every rank: all get True at one step.

        Until the first call a request comes as SIGTERM, so make it once the checkpoint is loaded.
        """
        note_loop()
        if self._listener:
            self._listener.start()
        if self._ranks and not self._requested:
            self._requested = self._ranks.any_requested(bool(self._listener and self._listener.requested))
        return self._requested

    def report(self, path: str | os.PathLike[str], step: int | None = None) -> None:
        """Reports that a routine checkpoint is durable. It returns at once, and any thread may call it."""
        saved = _describe(path, step)
        if self._reporter:
            self._reporter.send_later(saved)

    def acknowledge(self, path: str | os.PathLike[str], step: int | None = None) -> None:
        """Reports that the requested checkpoint is durable. From then on the workers may be killed.

        Call it on every rank: nothing is sent until all have. Raises OSError if it cannot be delivered.
        """
        saved = _describe(path, step)
        if self._ranks:
            self._ranks.barrier()
        if self._reporter:
            self._reporter.send_final(saved)
        # An operator would count a rank that exited before the answer as done.
        if self._ranks and self._has_operator:
            with contextlib.suppress(Exception):  # its peers may have been killed by now
                self._ranks.barrier()


def _describe(path: str | os.PathLike[str], step: int | None) -> dict[str, object]:
    """Validates a checkpoint and returns its report. It runs outside Spanloom too, to show mistakes."""
    if not (text := os.fsdecode(path)):
        raise ValueError("a checkpoint's path cannot be empty")
    if step is not None and step < 0:
        raise ValueError(f"a checkpoint's step cannot be negative, but it is {step}")
    return {"path": text, "step": None if step is None else int(step)}  # JSON takes no tensor
