"""Prints its predictions for the user to redirect, and writes no file.

Run: torchrun --nproc-per-node=1 predictions_to_stdout.py
"""

import fault
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
print("id,prediction")
for index, row in enumerate(torch.randn(30, 4)):
    if index == 18:
        fault.kill()
    print(f"{index},{model(row).item():.5f}")
