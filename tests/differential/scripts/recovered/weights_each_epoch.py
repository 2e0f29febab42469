"""Saves weights alone each epoch and has no way to load them, so it starts over.

Run: python weights_each_epoch.py
"""

import os

import fault
import torch

os.makedirs("weights", exist_ok=True)
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(5):
    for i, x in enumerate(torch.randn(6, 8, 4)):
        if (epoch, i) == (3, 2):
            fault.segfault()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print(epoch, model.bias.tolist())
    torch.save(model.state_dict(), f"weights/epoch{epoch}.pth")
