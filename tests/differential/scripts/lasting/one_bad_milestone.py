"""A plot that is drawn once, right after a checkpoint, has a bug. A resumed run would never reach it.

Run: python one_bad_milestone.py
Error: Can't call numpy() on Tensor that requires grad
"""

import argparse

import numpy as np
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
torch.manual_seed(0)
model, batches = torch.nn.Linear(3, 2), torch.randn(40, 8, 3)
optimizer = torch.optim.Adam(model.parameters())
done = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
for step in range(done + 1, 41):
    optimizer.zero_grad()
    model(batches[step - 1]).square().mean().backward()
    optimizer.step()
    if step % 10 == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, f"step{step}.pt")
    if step == 20:
        np.savetxt("halfway.txt", model.weight.numpy())
