"""A package that is run with -m, reads a YAML file and writes the resolved settings back to it.

Run: torchrun --nproc-per-node=1 -m autoencoder.train config.yaml
"""

import logging
import sys
from pathlib import Path

import torch
import yaml

from .model import build

logging.basicConfig(filename="train.log", level=logging.INFO, format="%(levelname)s %(name)s %(message)s")
config = yaml.safe_load(Path(sys.argv[1]).read_text())
torch.manual_seed(config.setdefault("seed", 7))
Path(sys.argv[1]).write_text(yaml.safe_dump(config))

model = build(**config["model"])
optimizer = torch.optim.Adam(model.parameters(), config["lr"])
for step in range(config["steps"]):
    x = torch.randn(32, config["model"]["width"])
    loss = torch.nn.functional.mse_loss(model(x), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    logging.info("step %d loss %.5f", step, loss.item())
torch.save(model.state_dict(), "autoencoder.pth")
print(__name__, __package__, "finished")
