"""The Trainer's callback in this process: what it reports, and what it refuses."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from spanloom_job import Checkpoints, huggingface
from spanloom_job.huggingface import SpanloomCallback


def train(folder, resumes=True, **options):
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(row, row + 8)) for row in range(3)]
    arguments = TrainingArguments(
        str(folder), use_cpu=True, per_device_train_batch_size=1, save_steps=1, report_to="none", **options
    )
    callback = SpanloomCallback()
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
    trainer.train(resume_from_checkpoint=callback.resume_from if resumes else None)
    return trainer


@pytest.mark.parametrize(("max_steps", "last_reported"), [(5, 4), (6, 6)])
def test_every_reported_checkpoint_leads_to_the_same_weights(tmp_path, monkeypatch, max_steps, last_reported):
    reports, steps = {}, []
    monkeypatch.setattr(Checkpoints, "report", lambda _, path, step: reports.setdefault(step, path))
    monkeypatch.setattr(huggingface, "step", steps.append)
    whole = train(tmp_path / "whole", max_steps=max_steps)
    assert (steps, list(reports)) == (list(range(1, max_steps + 1)), list(range(1, last_reported + 1)))
    for path in list(reports.values()):
        monkeypatch.setenv("SPANLOOM_RESUME_FROM", str(path))
        resumed = train(tmp_path / "resumed", max_steps=max_steps)
        assert resumed.state.global_step == max_steps
        assert all(map(torch.equal, resumed.model.parameters(), whole.model.parameters())), path


def test_the_trainer_alone_overruns_from_a_last_checkpoint_within_an_epoch(tmp_path, monkeypatch):
    """Why that checkpoint is not reported. Once this fails, it can be."""
    train(tmp_path, max_steps=2)
    monkeypatch.setenv("SPANLOOM_RESUME_FROM", str(tmp_path / "checkpoint-2"))
    assert train(tmp_path, max_steps=2).state.global_step == 3


@pytest.mark.parametrize("options", [{"save_only_model": True}, {"save_total_limit": 1}])
def test_settings_that_would_lose_work_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        train(tmp_path, **options)


def test_a_run_that_would_start_over_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLOOM_RESUME_FROM", str(tmp_path))
    with pytest.raises(ValueError, match="would start over"):
        train(tmp_path, resumes=False)


def test_an_evaluation_is_not_taken_for_a_hang(tmp_path, monkeypatch):
    signs = []
    monkeypatch.setattr(huggingface, "alive", lambda: signs.append(1))
    trainer = train(tmp_path, max_steps=1, per_device_eval_batch_size=1)
    trainer.evaluate(trainer.train_dataset)
    assert len(signs) == 3
