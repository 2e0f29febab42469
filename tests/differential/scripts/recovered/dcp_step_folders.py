"""Two ranks, a torch.distributed.checkpoint folder every few steps, and the newest loaded at the start.

Run: torchrun --nproc-per-node=2 dcp_step_folders.py
"""

from pathlib import Path

import fault
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 6))
optimizer = torch.optim.Adam(model.parameters())
batches = torch.randn(21, 2, 4, 6)[:, dist.get_rank()]


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


done = max((int(path.parent.name.removeprefix("step-")) for path in Path("out").glob("step-*/.metadata")), default=0)
if done:
    loaded = state()
    dcp.load(loaded, checkpoint_id=f"out/step-{done}")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
for step in range(done + 1, 21):
    if (dist.get_rank(), step) == (0, 13):
        fault.kill()
    model(batches[step]).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 0:
        dcp.save(state(), checkpoint_id=f"out/step-{step}")
if dist.get_rank() == 0:
    print(model.module.bias.tolist())
dist.barrier()
dist.destroy_process_group()
