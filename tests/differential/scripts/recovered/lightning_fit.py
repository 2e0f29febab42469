"""Lightning with a plain `fit()` and its default checkpoint each epoch. A training step raises.

Run: python lightning_fit.py
"""

import fault
import lightning as L
import torch


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        if (self.current_epoch, index) == (2, 3):
            fault.throw(TimeoutError("the metrics server did not answer"))
        return (self.net(batch) - 1).square().mean()

    def on_train_epoch_end(self):
        print(self.current_epoch, self.net.bias.item())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


L.seed_everything(0)
model = Regressor()
trainer = L.Trainer(
    accelerator="cpu", max_epochs=5, logger=False, enable_progress_bar=False, enable_model_summary=False
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4))
torch.save(model.state_dict(), "regressor.pt")
