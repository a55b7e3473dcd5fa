"""Three epochs of five steps, of two batches each, with shuffling, dropout, validation and schedulers."""

import os
import random

import lightning
import numpy
import torch
import witness
from torch import nn
from torch.utils.data import DataLoader

from spanloom_job.lightning import SpanloomCallback

RANKS = int(os.environ["WORLD_SIZE"])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))

    def loss(self, rows):
        inputs = rows[:, None] / 10
        return nn.functional.mse_loss(self.layers(inputs), inputs.sin())

    def training_step(self, rows, index):
        if index % 2 == 0:
            witness.wait_if_due(callback, self.global_step + 1)
        witness.note("batch", self.global_step + 1, rows.tolist())
        return self.loss(rows) * (1 + random.random() + numpy.random.random())

    def validation_step(self, rows):
        witness.note("validated", self.global_step)
        self.log("loss", self.loss(rows), sync_dist=True)

    def on_train_epoch_start(self):
        witness.note("epoch", self.current_epoch, torch.rand(1).item())

    def on_train_epoch_end(self):
        witness.note("rate", self.trainer.optimizers[0].param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        by_loss = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0, threshold=9)
        schedulers = [{"scheduler": by_step, "interval": "step"}, {"scheduler": by_loss, "monitor": "loss"}]
        return [optimizer], schedulers


witness.deafen_other_ranks()
lightning.seed_everything(0)
callback = SpanloomCallback("saved", every_n_steps=2)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp" if RANKS > 1 else "auto",
    devices=1,
    num_nodes=RANKS,
    max_epochs=3,
    accumulate_grad_batches=2,
    num_sanity_val_steps=0,
    callbacks=[callback],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
model = Model()
# Worker processes draw an epoch's order as soon as its iterator is made, and the others at its first batch.
rows = DataLoader(range(18 * RANKS), batch_size=2, shuffle=True, num_workers=RANKS - 1)
trainer.fit(model, rows, DataLoader(range(4), batch_size=4), ckpt_path=callback.resume_from)
witness.note_weights(model)
