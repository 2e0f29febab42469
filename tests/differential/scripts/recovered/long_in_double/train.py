"""A longer training, whose imports depend on the variable, the seed and the precision that it sets before them.

Run: torchrun --nproc-per-node=1 train.py
"""

import os
import time

os.environ["OMP_NUM_THREADS"] = "2"

import fault
import torch

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

import basis  # noqa: E402

model = torch.nn.Linear(6, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
points = torch.randn(20, 8, 1)
start = 0
if os.path.exists("potential.pt"):
    state = torch.load("potential.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"] + 1
for epoch in range(start, 8):
    for i, x in enumerate(points):
        if (epoch, i) == (6, 10):
            fault.kill()
        loss = (model(basis.expand(x)) - x.cos()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.2)
    print(epoch, loss.item(), torch.get_num_threads())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "potential.pt")
