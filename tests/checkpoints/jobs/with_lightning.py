"""Lightning, with its default checkpoints. It resumes only when the environment says so."""

import os

import lightning
import torch
from faults import die_if, note_step, write_weights


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def training_step(self, batch, index):
        return self.layers(batch).square().mean()

    def on_train_batch_end(self, outputs, batch, index):
        note_step(self.global_step)
        die_if("DIE_AFTER", self.global_step)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


lightning.seed_everything(0)
ranks = int(os.environ.get("WORLD_SIZE", 1))
model, data = Model(), torch.utils.data.DataLoader(torch.randn(16 * ranks, 4), batch_size=4)
trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", devices=ranks, enable_progress_bar=False)
trainer.fit(model, data, ckpt_path=os.environ.get("BY_HAND"))
write_weights(model)
