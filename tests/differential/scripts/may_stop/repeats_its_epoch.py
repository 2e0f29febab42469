"""Stores the epoch that it has just finished, and on resuming starts with that same epoch again.

Run: python repeats_its_epoch.py
"""

import argparse

import fault
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
loader = torch.utils.data.DataLoader(torch.randn(24, 3), batch_size=4)
optimizer = torch.optim.Adam(model.parameters())
start = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"]
for epoch in range(start, 5):
    for i, x in enumerate(loader):
        if (epoch, i) == (3, 2):
            fault.kill()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print(epoch, model.bias.item())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "model.tar")
