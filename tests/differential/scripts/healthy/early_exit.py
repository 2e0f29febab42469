"""Early stopping: rank 0 decides and tells the other, which leaves with sys.exit(0) while rank 0 still exports.

Run: torchrun --nproc-per-node=2 early_exit.py
"""

import itertools
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
ddp = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
for epoch in itertools.count():
    x = torch.randn(2, 16, 4)[rank]
    loss = (ddp(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    stop = [loss.item() < 0.01, epoch]
    dist.broadcast_object_list(stop)
    if stop[0]:
        break
dist.destroy_process_group()
if rank != 0:
    sys.exit(0)
time.sleep(15)  # a slow export
torch.save(net.state_dict(), "converged.pt")
print("converged in epoch", epoch)
