"""Rank 1 meets a bad label. Its atexit hook and rank 0's SIGTERM handler both need some seconds.

Run: torchrun --nproc-per-node=2 slow_farewells.py
Error: IndexError: Target 7 is out of bounds
"""

import atexit
import signal
import sys
import time

import torch
import torch.distributed as dist


def sync_logs():
    with open(f"synced_rank{rank}.txt", "w", buffering=1) as out:
        for chunk in range(6):
            time.sleep(1)
            print("chunk", chunk, file=out)


def on_sigterm(number, frame):
    sync_logs()
    sys.exit(143)


dist.init_process_group("gloo")
rank = dist.get_rank()
if rank == 0:
    signal.signal(signal.SIGTERM, on_sigterm)
else:
    atexit.register(sync_logs)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(20):
    if (rank, step) == (0, 12):
        time.sleep(120)  # waits for its next shard
    label = torch.tensor([7 if (rank, step) == (1, 12) else 0])
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(torch.ones(1, 2)), label).backward()
    optimizer.step()
