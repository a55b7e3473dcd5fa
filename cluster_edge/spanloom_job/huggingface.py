"""The checkpoint handshake as a callback for Hugging Face's Trainer."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from spanloom_job import Checkpoints, alive, step
from spanloom_job._durable import make_durable

__all__ = ["SpanloomCallback"]


class SpanloomCallback(TrainerCallback):  # type: ignore[misc]
    """Reports the Trainer's steps and checkpoints. When asked to stop, it has one saved, and exits."""

    def __init__(self) -> None:
        self._checkpoints = Checkpoints()
        self._handshake = ExitStack()
        self._requested = False
        self._stops_after_save = False

    @property
    def resume_from(self) -> str | None:
        """What to give `train` as `resume_from_checkpoint`."""
        return self._checkpoints.resume_from

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if args.save_only_model:
            raise ValueError("a run cannot resume from what save_only_model saves: turn it off")
        if args.save_total_limit == 1:
            raise ValueError("save_total_limit=1 deletes the checkpoint that a run resumes from: set it to 2")
        if self.resume_from and not state.global_step:
            raise ValueError(
                f"this run would start over, though {self.resume_from} is saved: "
                "call train(resume_from_checkpoint=callback.resume_from)"
            )
        self._handshake.close()  # the Trainer begins again after it finds a batch too large
        self._checkpoints = self._handshake.enter_context(Checkpoints())
        self._checkpoints.requested()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        step(state.global_step)
        self._requested = self._checkpoints.requested()
        # A resumed run would skip an epoch's evaluation, so after its last step the save waits for that.
        if control.should_save or not _ends_epoch(state):
            self._save_if_requested(state, control)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        alive()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._save_if_requested(state, control)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not _can_resume(state):
            return
        path = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
        make_durable(path)
        if self._stops_after_save:
            with self._handshake:
                self._checkpoints.acknowledge(path, state.global_step)
            raise SystemExit(0)  # what follows `train` must not take the model for a finished one
        self._checkpoints.report(path, state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._handshake.close()

    def _save_if_requested(self, state: TrainerState, control: TrainerControl) -> None:
        if self._requested and _can_resume(state):
            control.should_save = self._stops_after_save = True


def _ends_epoch(state: TrainerState) -> bool:
    return float(state.epoch).is_integer()


def _can_resume(state: TrainerState) -> bool:
    """The Trainer trains past `max_steps` if it resumes there in the middle of an epoch."""
    return state.global_step < state.max_steps or _ends_epoch(state)
