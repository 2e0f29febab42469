"""Two ranks save with torch.distributed.checkpoint, again and again into one folder.

Run: torchrun --nproc-per-node=2 dcp_same_folder.py
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 6))
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(dist.get_rank())
for step in range(1, 13):
    model(torch.randn(4, 6)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="checkpoint")
        if dist.get_rank() == 0:
            print("saved at step", step)
dist.barrier()
dist.destroy_process_group()
