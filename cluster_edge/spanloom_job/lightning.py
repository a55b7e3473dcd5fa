"""The checkpoint handshake as a callback for Lightning.

Lightning alone resumes an epoch from its first batch, in another order. It also has no hook between two
batches, the only place where a checkpoint neither skips nor repeats anything. So the callback wraps two
methods of the epoch loop: `on_run_start` and `advance`.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from spanloom_job import Checkpoints, _random_state, alive, step
from spanloom_job._durable import make_durable

__all__ = ["SpanloomCallback"]

_KEPT = 3
_KEY = "spanloom_random_states"


class SpanloomCallback(Callback):  # type: ignore[misc]
    """Saves under `folder` every so many steps, at the end, and when asked to stop, after which it exits."""

    def __init__(self, folder: str | os.PathLike[str], *, every_n_steps: int = 1000) -> None:
        if every_n_steps < 1:
            raise ValueError(f"every_n_steps must be at least 1, but it is {every_n_steps}")
        if "://" in os.fspath(folder):
            raise ValueError(f"expected a folder that every worker has mounted, not {folder}")
        self._folder = Path(folder, os.environ.get("SPANLOOM_JOB_ID", "")).absolute()
        self._every_n_steps = every_n_steps
        self._checkpoints = Checkpoints()
        self._handshake = ExitStack()
        self._first_step = self._saved_step = 0
        self._epoch_state: _random_state.RandomState = {}  # from which this epoch's order was drawn
        self._to_save: list[Any] | None = None  # each rank's random states, during a save
        self._loaded: list[Any] | None = None  # the same, until the run has resumed

    @property
    def resume_from(self) -> str | None:
        """What to give `fit` as `ckpt_path`."""
        reported = self._checkpoints.resume_from
        if reported and not Path(reported).exists():  # deleted while newer reports could not get through
            return str(next(iter(self._saved()), reported))
        return reported

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.resume_from and not trainer.ckpt_path:
            raise ValueError(
                f"this run would start over, though {self.resume_from} is saved: "
                "call fit(..., ckpt_path=callback.resume_from)"
            )
        self._first_step = self._saved_step = trainer.global_step
        self._checkpoints = self._handshake.enter_context(Checkpoints())
        loop = trainer.fit_loop.epoch_loop
        for name, wrapper in (("on_run_start", self._begin_epoch), ("advance", self._before_batch)):
            setattr(loop, name, partial(wrapper, trainer, partial(getattr(type(loop), name), loop)))
            self._handshake.callback(delattr, loop, name)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        step(trainer.global_step)
        with self._handshake:
            self._checkpoints.report(self._save(trainer, "last"), trainer.global_step)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        alive()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._to_save:
            checkpoint[_KEY] = self._to_save

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._loaded = checkpoint.get(_KEY)

    def _begin_epoch(self, trainer: Trainer, begin: Callable[[Any], None], fetcher: Any) -> None:
        """Notes what the epoch's order is drawn from. A resumed run draws it again, and finds its place."""
        loaders, loaded, self._loaded = _loaders(trainer), self._loaded, None
        own = loaded[trainer.global_rank] if loaded and trainer.global_rank < len(loaded) else None
        if own:
            _random_state.restore(own["epoch"], loaders)
        self._epoch_state = _random_state.capture(loaders)
        if not all(hasattr(loader, "load_state_dict") for loader in loaders):  # those keep their own place
            # Lightning made a run's first iterator long before. A stream may be readable only once.
            if loaded if trainer.current_epoch else fetcher.length is not None:
                iter(fetcher)
            if loaded:
                done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
                _skip(fetcher, done)
        begin(fetcher)
        if own:
            _random_state.restore(own["now"], loaders)
        if loaded:
            trainer.fit_loop.restarting = False  # nothing was left half done, for Lightning to skip

    def _before_batch(self, trainer: Trainer, advance: Callable[[Any], None], fetcher: Any) -> None:
        done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        if done % trainer.accumulate_grad_batches == 0:  # a checkpoint holds no gradients
            self._between_steps(trainer)
        advance(fetcher)

    def _between_steps(self, trainer: Trainer) -> None:
        if trainer.global_step > self._first_step:  # loading a checkpoint is no progress
            step(trainer.global_step)
        if self._checkpoints.requested():
            with self._handshake:
                self._checkpoints.acknowledge(self._save_place(trainer), trainer.global_step)
            raise SystemExit(0)  # what follows `fit` must not take the model for a finished one
        if trainer.global_step >= self._saved_step + self._every_n_steps:
            self._checkpoints.report(self._save_place(trainer), trainer.global_step)

    def _save_place(self, trainer: Trainer) -> Path:
        """Saves a checkpoint with what each rank needs to go on from this very batch."""
        own = {"epoch": self._epoch_state, "now": _random_state.capture(_loaders(trainer))}
        self._to_save = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(self._to_save, own)
        path = self._save(trainer, "attempt")
        self._to_save = None
        return path

    def _save(self, trainer: Trainer, label: str) -> Path:
        # With the attempt in its name, a save never writes over the checkpoint that the run resumed from.
        attempt = os.environ.get("SPANLOOM_ATTEMPT", "1")
        path = self._folder / f"spanloom-{trainer.global_step:09}-{label}-{attempt}.ckpt"
        trainer.save_checkpoint(path, weights_only=False)
        make_durable(path)
        self._saved_step = trainer.global_step
        if trainer.is_global_zero:
            for old in [each for each in self._saved() if each < path][: 1 - _KEPT]:
                (shutil.rmtree if old.is_dir() else os.remove)(old)  # a sharded one is a folder
        return path

    def _saved(self) -> list[Path]:
        return sorted(self._folder.glob("spanloom-*.ckpt"))


def _skip(fetcher: Any, batches: int) -> None:
    """Loads batches and drops them, which late in an epoch can take longer than a hang is given."""
    skipped = 0
    for _ in islice(iter(fetcher.__next__, None), batches):
        skipped += 1
        alive()
    fetcher.fetched -= skipped  # the epoch loop counts them as it begins


def _loaders(trainer: Trainer) -> list[object]:
    return list(trainer.fit_loop._combined_loader.flattened)
