"""Train under Lightning or Trainer with three workers, capped at none, until sample 5 of a `random_split` fails."""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info, random_split


class Numbers(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        Path(f"loaded-in-{'worker' if get_worker_info() else 'rank'}").touch()
        if index == 5:
            raise ValueError("no label")
        return {"inputs": torch.ones(2)}


class Model(torch.nn.Linear):
    def forward(self, inputs):
        return {"loss": super().forward(inputs).sum()}


def with_lightning(dataset):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(2, 1)

        def train_dataloader(self):
            return DataLoader(dataset, batch_size=2, num_workers=3, persistent_workers=True, prefetch_factor=3)

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    lightning.seed_everything(0, workers=True)
    # DDP makes Lightning rebuild the loader from its constructor's signature.
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=1, max_epochs=1, barebones=True)
    trainer.fit(Module())


def with_trainer(dataset):
    from transformers import Trainer, TrainingArguments

    workers = {"dataloader_num_workers": 3, "dataloader_persistent_workers": True, "dataloader_prefetch_factor": 3}
    arguments = TrainingArguments("out", per_device_train_batch_size=2, use_cpu=True, report_to=[], **workers)
    Trainer(Model(2, 1), arguments, train_dataset=dataset).train()


sys.modules["_rankwatch_probe.state"].plan["changes"] = {"num_workers": 0}
{"lightning": with_lightning, "trainer": with_trainer}[sys.argv[1]](random_split(Numbers(), [8])[0])
