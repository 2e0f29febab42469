"""Trains, saves, then evaluates, each epoch. One evaluation fails, and resuming would go past it.

Run: python evaluation_interrupted.py
"""

import argparse
import json

import fault
import torch


@torch.no_grad()
def evaluate():
    if epoch == 2:
        fault.throw(OSError(5, "Input/output error"))
    return model(validation).square().mean().item()


parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
torch.manual_seed(0)
model, training, validation = torch.nn.Linear(3, 1), torch.randn(5, 8, 3), torch.randn(8, 3)
optimizer = torch.optim.Adam(model.parameters())
start = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"] + 1
for epoch in range(start, 5):
    for x in training:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "checkpoint.pth")
    record = {"epoch": epoch, "val_loss": evaluate()}
    with open("log.txt", "a") as log:
        log.write(json.dumps(record) + "\n")
