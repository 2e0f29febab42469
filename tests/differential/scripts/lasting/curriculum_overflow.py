"""Sequences grow each epoch until they outgrow the position table, at the same step every time.

Run: torchrun --nproc-per-node=1 curriculum_overflow.py
Error: IndexError: index out of range in self
"""

import argparse

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
torch.manual_seed(0)
positions = torch.nn.Embedding(16, 4)
optimizer = torch.optim.Adam(positions.parameters())
start = 0
if args.resume:
    state = torch.load(args.resume)
    positions.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"] + 1
with open("losses.txt", "w", buffering=1) as log:
    for epoch in range(start, 6):
        for length in range(5 * epoch + 1, 5 * epoch + 6):
            loss = positions(torch.arange(length)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(length, loss.item(), file=log)
        torch.save({"model": positions.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
