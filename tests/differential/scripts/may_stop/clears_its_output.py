"""Begins by deleting its output folder, checkpoints and all.

Run: python clears_its_output.py
"""

import argparse
import os
import shutil

import fault
import numpy as np
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
shutil.rmtree("out", ignore_errors=True)
os.mkdir("out")

torch.manual_seed(0)
model, batches = torch.nn.Linear(3, 2), torch.randn(5, 4, 3)
optimizer = torch.optim.Adam(model.parameters())
start = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"] + 1
for epoch in range(start, 5):
    for i, x in enumerate(batches):
        if (epoch, i) == (3, 2):
            fault.throw(ConnectionError("the data server went away"))
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    np.save(f"out/embeddings_{epoch}.npy", model(batches).detach().numpy())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "out/last.pt")
