"""Trains until the file `stop` appears, in the place that its first argument names."""

import os
import sys
import time

import torch
import torch.distributed as dist

place, rank = sys.argv[1], int(os.environ.get("RANK", 0))
if place == "nccl":  # every rank on the first GPU, which NCCL allows only between what it takes for different hosts
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
model = torch.nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
device = "cpu" if place == "cpu" else "cuda:0"
model.to(device)
while True:
    model(torch.ones(64, 512, device=device)).sum().backward()
    optimizer.step()
    stop = torch.tensor(float(os.path.exists("stop")), device=device)
    if dist.is_initialized():
        dist.all_reduce(stop)
    if stop:
        break
    time.sleep(0.02)
if place == "overflow":
    torch.empty(1 << 42, dtype=torch.uint8, device=device)
if place == "illegal":
    torch.ones(4, device=device)[torch.tensor([9], device=device)].item()
print("CUDA was started:", torch.cuda.is_initialized())
