"""While this runs, its user tries out another loss in a module that it has imported. Then it is killed.

Run: torchrun --nproc-per-node=1 train.py
Meanwhile: until [ -e last.pt ]; do sleep 0.1; done; sed -i 's/square/exp/' losses.py
"""

import os
import time

import fault
import torch
from losses import criterion

torch.manual_seed(0)
model, batches = torch.nn.Linear(3, 1), torch.randn(5, 8, 3)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
start = 0
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"] + 1
for epoch in range(start, 5):
    for i, x in enumerate(batches):
        if (epoch, i) == (3, 3):
            fault.kill()
        optimizer.zero_grad()
        criterion(model(x)).backward()
        optimizer.step()
        time.sleep(0.2)
    print(epoch, model.bias.item())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
