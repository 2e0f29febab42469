"""Staged fine-tuning: the head alone, then everything. `--resume` knows nothing of stages, and the second is killed.

Run: python head_then_body.py
"""

import argparse

import fault
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()

torch.manual_seed(0)
batches = torch.randn(5, 8, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
start = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"] + 1

for stage, epochs in (("head", 3), ("whole", 4)):
    model[0].requires_grad_(stage == "whole")
    for epoch in range(start, epochs):
        for i, x in enumerate(batches):
            if (stage, epoch, i) == ("whole", 2, 2):
                fault.kill()
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()
        print(stage, epoch, model[2].bias.item())
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, f"{stage}.pt")
    start = 0
