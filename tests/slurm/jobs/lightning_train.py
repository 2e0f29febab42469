"""Lightning as it comes: under SLURM it answers SIGUSR1 with a checkpoint and a requeue of its own."""

import os
import time

import lightning
import torch

REQUEUED = "SLURM_RESTART_COUNT" in os.environ


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def on_train_start(self):
        self.first = self.global_step
        with open("trace", "a") as trace:
            trace.write(f"began at {self.first}\n")

    def training_step(self, batch, index):
        time.sleep(0.1)
        self.trainer.should_stop = REQUEUED and self.global_step > self.first + 3
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


trainer = lightning.Trainer(max_epochs=10_000, accelerator="cpu", logger=False, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(20, 4)))
