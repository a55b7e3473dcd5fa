"""One part's workers, from their launch to the verdict on how they ended."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.local.worker import KeeperLostError, Nursery, StartError, Worker
from spanloom_edge.runtime.backend import Ending
from spanloom_edge.runtime.checkpoints import Channel
from spanloom_schemas.log.observations import PartOutcome

_KILL_AFTER_S = 5


class Launch(Struct, frozen=True):
    worker: int
    command: tuple[str, ...]
    environment: dict[str, str]
    log: Path


class Run:
    def __init__(self, nursery: Nursery, launches: Sequence[Launch], channel: Channel) -> None:
        self._nursery, self._launches, self._channel = nursery, launches, channel
        self._workers: list[Worker] = []
        self._running = 0
        self._exit_codes: dict[int, int] = {}
        self._verdict: Ending | None = None  # the first cause wins, since later ones follow from it
        self._signal: signal.Signals | None = None  # the strongest sent so far
        self._kill_timer: asyncio.TimerHandle | None = None

    async def to_the_end(self, on_started: Callable[[], None]) -> Ending:
        async with asyncio.TaskGroup() as watchers:
            for launch in self._launches:
                if self._signal is None and (worker := await self._launch(launch)):
                    watchers.create_task(self._watch(launch.worker, worker, on_started))
        if self._kill_timer:
            self._kill_timer.cancel()
        verdict = self._verdict or Ending("finished" if self._ran_its_course() else "stopped")
        return replace(verdict, exit_codes=tuple(sorted(self._exit_codes.items())))

    def request_checkpoint(self, seconds_left: float, needs_no_signal: bool) -> None:
        self._channel.request(seconds_left)
        if not (needs_no_signal or self._channel.polled):
            self._send(signal.SIGTERM)

    def stop(self, outcome: PartOutcome, message: str = "", *, at_once: bool = False) -> None:
        self._verdict = self._verdict or Ending(outcome, message)
        self._send(signal.SIGKILL if at_once else signal.SIGTERM)
        if self._kill_timer is None:
            loop = asyncio.get_running_loop()
            self._kill_timer = loop.call_later(_KILL_AFTER_S, self._send, signal.SIGKILL)

    def _fail(self, worker: int, cause: str) -> None:
        self._verdict = self._verdict or Ending("failed", f"worker {worker} {cause}", worker)
        self.stop("failed")

    async def _launch(self, launch: Launch) -> Worker | None:
        try:
            launch.log.parent.mkdir(parents=True, exist_ok=True)
            worker = await Worker.launch(self._nursery, launch.command, launch.environment, launch.log)
        except OSError as error:
            self.stop("failed", f"the edge could not launch worker {launch.worker}: {error}")
            return None
        self._workers.append(worker)
        self._pass_signal_to(worker)  # one may have been sent meanwhile
        return worker

    async def _watch(self, index: int, worker: Worker, on_started: Callable[[], None]) -> None:
        try:
            await worker.running()
            self._running += 1
            if self._running == len(self._launches):
                on_started()
            code = self._exit_codes[index] = await worker.exit_code()
        except StartError as error:
            # A command is private and this message cannot be redacted, so only the worker's log names it.
            self._fail(index, f"could not start its command: {error}")
        except KeeperLostError:
            self.stop("lost", f"the process that watched over worker {index} was killed")
        else:
            # During a checkpoint the others may still be saving, and torchrun exits with 1 even on success.
            if code != 0 and not self._channel.requested:
                self._fail(index, _describe_exit(code))

    def _ran_its_course(self) -> bool:
        return self._signal is None and not self._channel.told and not any(self._exit_codes.values())

    def _send(self, number: signal.Signals) -> None:
        if self._signal not in (number, signal.SIGKILL):
            self._signal = number
            for worker in self._workers:
                self._pass_signal_to(worker)

    def _pass_signal_to(self, worker: Worker) -> None:
        if self._signal is signal.SIGTERM:
            worker.terminate()
        elif self._signal is signal.SIGKILL:
            worker.kill()


def _describe_exit(code: int) -> str:
    if code > 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
