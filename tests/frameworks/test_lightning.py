"""The Lightning callback in this process: every routine checkpoint, with each kind of data."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from spanloom_job import lightning as module
from spanloom_job.lightning import SpanloomCallback

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.seen = []

    def training_step(self, rows):
        self.seen.append((self.global_step, rows.tolist()))
        return self.layers(rows[:, None] / 10).square().mean()

    def validation_step(self, rows):
        self.seen.append((self.global_step - 1, "validated"))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


class KeepsItsPlace:
    place = 0

    def __len__(self):
        return 5

    def __iter__(self):
        self.place %= 5
        while self.place < 5:
            self.place += 1
            yield torch.tensor([self.place])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def shuffled():
    return DataLoader(range(5), shuffle=True)


def fit(folder, data=shuffled, resumes=True, **options):
    lightning.seed_everything(0, verbose=False)
    callback, model = SpanloomCallback(folder, every_n_steps=1), Model()
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        accumulate_grad_batches=2,
        num_sanity_val_steps=0,
        callbacks=[callback],
        **quiet,
        **options,
    )
    trainer.fit(model, data(), DataLoader([0]), ckpt_path=callback.resume_from if resumes else None)
    return model


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"max_steps": 8}, id="max_steps"),
        pytest.param({"max_epochs": 3, "val_check_interval": 2}, id="validation within an epoch"),
        pytest.param({"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}, id="reloaded"),
        pytest.param({"max_epochs": 3, "data": lambda: DataLoader(Stream())}, id="a stream"),
        pytest.param({"max_epochs": 3, "data": KeepsItsPlace}, id="a stateful loader"),
        pytest.param(
            {
                "max_epochs": 3,
                "data": lambda: DataLoader(range(5), shuffle=True, generator=torch.Generator()),
            },
            id="a generator of its own",
        ),
    ],
)
def test_every_checkpoint_leads_to_the_same_batches_and_weights(tmp_path, monkeypatch, options):
    monkeypatch.setattr(module, "_KEPT", 100)
    whole = fit(tmp_path / "whole", **options)
    saved = sorted((tmp_path / "whole").iterdir())
    assert len(saved) >= 8
    for step, path in enumerate(saved, 1):
        monkeypatch.setenv("SPANLOOM_RESUME_FROM", str(path))
        resumed = fit(tmp_path / "resumed", **options)
        assert resumed.seen == [each for each in whole.seen if each[0] >= step], path
        assert all(map(torch.equal, resumed.parameters(), whole.parameters())), path


def test_a_run_that_would_start_over_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLOOM_RESUME_FROM", str(tmp_path))
    with pytest.raises(ValueError, match="would start over"):
        fit(tmp_path, resumes=False, max_steps=1)


def test_the_oldest_checkpoint_stands_in_for_a_reported_one_that_is_deleted(tmp_path, monkeypatch):
    fit(tmp_path, max_steps=5)
    monkeypatch.setenv("SPANLOOM_RESUME_FROM", str(tmp_path / "spanloom-000000001-attempt-1.ckpt"))
    assert SpanloomCallback(tmp_path).resume_from == str(tmp_path / "spanloom-000000003-attempt-1.ckpt")


def test_validating_and_finding_its_place_are_not_taken_for_a_hang(tmp_path, monkeypatch):
    signs = []
    monkeypatch.setattr(module, "alive", lambda: signs.append(1))
    fit(tmp_path, max_epochs=1)
    assert len(signs) == 1
    monkeypatch.setenv("SPANLOOM_RESUME_FROM", str(next(tmp_path.glob("*2-attempt*"))))
    fit(tmp_path, max_epochs=1)
    assert len(signs) == 1 + 4 + 1  # two steps of two batches are skipped
