"""Online learning from a pipe, which cannot be read a second time.

Run: python learns_from_a_pipe.py
Input: seq 60
"""

import os
import sys

import fault
import torch

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
if os.path.exists("online.pt"):
    state = torch.load("online.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
for number in map(int, sys.stdin):
    if number == 35:
        fault.kill()
    optimizer.zero_grad()
    (model(torch.tensor([number / 60])) - 1).square().sum().backward()
    optimizer.step()
    if number % 10 == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": number}, "online.pt")
print(model.weight.item())
