"""Is killed half-way through writing over its only checkpoint.

Run: python killed_while_saving.py
"""

import io
import os

import fault
import torch


class SlowDisk(io.FileIO):
    def write(self, data):
        if epoch == 3 and self.tell() > 1000:
            fault.kill()
        return super().write(data)


torch.manual_seed(0)
batches = torch.randn(5, 4, 32)
model = torch.nn.Linear(32, 32)
optimizer = torch.optim.Adam(model.parameters())
start = 0
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"] + 1
for epoch in range(start, 6):
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print("epoch", epoch)
    with SlowDisk("last.pt", "w") as file:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, file)
