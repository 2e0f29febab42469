"""Rank 0 runs a slow download tool while the other rank waits at a barrier.

Run: torchrun --nproc-per-node=2 rank_zero_prepares.py
"""

import subprocess
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for part, seconds in enumerate([0, 80]):
    if dist.get_rank() == 0:
        print("fetching part", part)
        subprocess.run(f"sleep {seconds}; seq 10 > part{part}.txt", shell=True, check=True)
    dist.barrier()
    for line in Path(f"part{part}.txt").read_text().split():
        optimizer.zero_grad()
        model(torch.tensor([float(line)])).square().sum().backward()
        optimizer.step()
if dist.get_rank() == 0:
    torch.save(model.module.state_dict(), "model.pt")
dist.barrier()
dist.destroy_process_group()
