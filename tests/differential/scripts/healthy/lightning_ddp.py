"""Lightning starts its own second process, keeps the best two checkpoints and logs to CSV.

Run: python lightning_ddp.py
"""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader


class Denoiser(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 6)

    def training_step(self, batch):
        return (self.layer(batch + 0.1 * torch.randn_like(batch)) - batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", (self.layer(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


if __name__ == "__main__":
    L.seed_everything(3)
    best = ModelCheckpoint("checkpoints", monitor="val_loss", save_top_k=2, save_last=True)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=4,
        callbacks=[best],
        logger=CSVLogger("logs", version=0),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Denoiser(), DataLoader(torch.randn(32, 6), batch_size=4), DataLoader(torch.randn(8, 6), batch_size=4))
    trainer.print(best.best_model_path)
