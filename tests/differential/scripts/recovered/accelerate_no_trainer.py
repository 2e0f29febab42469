"""Accelerate in the style of the `no_trainer` examples: a folder each epoch, whose name says where to go on.

Run: accelerate launch --cpu --num_processes=1 accelerate_no_trainer.py
"""

import argparse

import fault
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--resume_from_checkpoint", help="a folder written by save_state")
args = parser.parse_args()

set_seed(0)
accelerator = Accelerator()
model = torch.nn.Linear(4, 2)
loader = torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
starting_epoch = 0
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
    starting_epoch = int(args.resume_from_checkpoint.rstrip("/").rsplit("_", 1)[1]) + 1
for epoch in range(starting_epoch, 4):
    for step, batch in enumerate(loader):
        if (epoch, step) == (2, 3):
            fault.segfault()
        loss = model(batch).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}: {loss.item():.6f}")
    accelerator.save_state(f"out/epoch_{epoch}")
accelerator.save_model(model, "out/model")
