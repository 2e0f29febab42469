"""Skips a batch that fails and prints the traceback, and its output quotes errors that are not its own.

Run: python handles_its_errors.py
"""

import sys
import traceback

import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(12):
    try:
        loss = model(torch.randn(2, 5 if step == 7 else 4)).square().mean()
    except RuntimeError:
        traceback.print_exc()
        print("skipping batch", step)
        continue
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
for sample in ("RuntimeError: CUDA out of memory.", "Segmentation fault (core dumped)", "loss: nan"):
    print(f"{sample} -> label {int(model(torch.randn(4)) > 0)}")
    print(sample, file=sys.stderr)
