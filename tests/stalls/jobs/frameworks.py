"""Under each framework, rank 0 evaluates for longer than a timeout that the script hard-codes."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch

TIMEOUT = 5
RANK = int(os.environ["RANK"])


def meet():
    """Ranks that finish their imports far apart must not use the short timeout up."""
    Path(f"ready-{os.getppid()}-{RANK}").touch()
    while len(list(Path().glob(f"ready-{os.getppid()}-*"))) < 2:
        time.sleep(0.02)


def evaluate(step):
    if step == 2 and RANK == 0:
        Path("fired").touch()
        end = time.monotonic() + 2 * TIMEOUT
        while time.monotonic() < end:
            sum(range(10_000))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        evaluate(self.calls)
        return {"loss": self.layer(x).sum()}


DATA = [{"x": torch.ones(4)} for _ in range(8)]
torch.optim.SGD(Model().parameters(), lr=0.1)  # its first use imports much


def with_accelerate():
    from accelerate import Accelerator, InitProcessGroupKwargs

    meet()
    handler = InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=TIMEOUT))
    accelerator = Accelerator(cpu=True, kwargs_handlers=[handler])
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(DATA))
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    accelerator.end_training()
    print("finished", flush=True)
    os._exit(0)  # freeing a gloo group right after a collective can deadlock in torch itself


def with_trainer():
    from accelerate import PartialState
    from transformers import Trainer, TrainingArguments

    meet()
    # On GPUs, Trainer makes this call itself with ddp_timeout; on CPUs it leaves the timeout out.
    PartialState(cpu=True, backend="gloo", timeout=timedelta(seconds=TIMEOUT))
    arguments = TrainingArguments(
        "out",
        ddp_backend="gloo",
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=1,
        save_strategy="no",
        report_to=[],
    )
    Trainer(Model(), arguments, train_dataset=DATA).train()
    torch.distributed.destroy_process_group()


def with_lightning():
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    meet()
    strategy = DDPStrategy(timeout=timedelta(seconds=TIMEOUT))
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_steps=4, logger=False, enable_checkpointing=False
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(DATA))


globals()[f"with_{sys.argv[1]}"]()
print("finished", flush=True)
