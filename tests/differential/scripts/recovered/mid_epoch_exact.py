"""Saves in mid-epoch, and on resuming skips just the batches that it has had.

Run: torchrun --nproc-per-node=1 mid_epoch_exact.py
"""

import argparse
from itertools import islice

import fault
import torch
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()

torch.manual_seed(0)
data = torch.randn(40, 4)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
step = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
for epoch in range(step // 10, 4):
    loader = DataLoader(data, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(epoch))
    for batch in islice(loader, step % 10, None):
        if step == 26:
            fault.kill()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        step += 1
        if step % 4 == 0:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch, "step": step},
                "last.pt",
            )
    print(epoch, model.bias.item())
