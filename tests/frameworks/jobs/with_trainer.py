"""Three epochs of five steps, of two batches each, with shuffling, dropout, evaluation and a scheduler."""

import os

import torch
import witness
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from spanloom_job.huggingface import SpanloomCallback

RANKS = int(os.environ["WORLD_SIZE"])


class WatchedTrainer(Trainer):
    def training_step(self, model, inputs, *rest):
        if self.accelerator.sync_gradients:
            witness.wait_if_due(callback, self.state.global_step + 1)
        witness.note("batch", self.state.global_step + 1, inputs["input_ids"][:, 0].tolist())
        return super().training_step(model, inputs, *rest)

    def evaluate(self, *arguments, **options):
        witness.note("validated", self.state.global_step)
        return super().evaluate(*arguments, **options)


witness.deafen_other_ranks()
set_seed(0)
config = GPT2Config(
    vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config)
rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(row, row + 8)) for row in range(18 * RANKS)]
arguments = TrainingArguments(
    f"saved/{os.environ['SPANLOOM_JOB_ID']}",
    use_cpu=True,
    ddp_backend="gloo" if RANKS > 1 else None,
    num_train_epochs=3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    eval_strategy="epoch",
    save_steps=4,
    save_total_limit=3,
    report_to="none",
    disable_tqdm=True,
)
callback = SpanloomCallback()
trainer = WatchedTrainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[callback])
trainer.train(resume_from_checkpoint=callback.resume_from)
witness.note_weights(model)
