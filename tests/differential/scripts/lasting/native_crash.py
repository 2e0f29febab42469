"""An extension crashes on the same sample every time. Only the best weights are saved.

Run: torchrun --nproc-per-node=1 native_crash.py
Error: SIGSEGV
"""

import ctypes

import torch

torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
lowest = float("inf")
for step, x in enumerate(torch.randn(40, 8, 3)):
    if step == 23:
        ctypes.string_at(0)
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if loss < lowest:
        lowest = loss.item()
        torch.save(model.state_dict(), "best.pt")
        print(step, lowest)
