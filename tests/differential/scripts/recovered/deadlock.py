"""Rank 1 takes a lock that it already holds, and rank 0 waits for it until the script's timeout.

Run: torchrun --nproc-per-node=2 deadlock.py
"""

import os
import threading
from datetime import timedelta

import fault
import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=90))
torch.manual_seed(0)
batches = torch.randn(30, 2, 4, 4)[:, dist.get_rank()]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
cache_lock = threading.Lock()
done = 0
if os.path.exists("state.pt"):
    state = torch.load("state.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
for step in range(done, 30):
    with cache_lock:
        if (dist.get_rank(), step) == (1, 23) and fault.strikes():
            cache_lock.acquire()
    optimizer.zero_grad()
    model(batches[step]).square().mean().backward()
    optimizer.step()
    if step % 10 == 9 and dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, "state.pt")
dist.barrier()
dist.destroy_process_group()
