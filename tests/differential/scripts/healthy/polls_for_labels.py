"""Active learning: between rounds, rank 0 polls for labels that someone else delivers.

Run: torchrun --nproc-per-node=2 polls_for_labels.py
Meanwhile: until [ -e query.txt ]; do sleep 1; done; sleep 80; echo 2.5 >labels.new; mv labels.new labels.txt
"""

import time
from pathlib import Path

import torch
import torch.distributed as dist


def ask_for_label():
    print("asking for a label")
    Path("query.txt").write_text("sample 17\n")
    while not Path("labels.txt").exists():
        time.sleep(0.5)
    return float(Path("labels.txt").read_text())


def train(target):
    for _ in range(15):
        optimizer.zero_grad()
        (model(torch.ones(2)) - target).square().sum().backward()
        optimizer.step()


dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
train(1.0)
label = torch.tensor(ask_for_label() if dist.get_rank() == 0 else 0.0)
dist.broadcast(label, 0)
train(label)
if dist.get_rank() == 0:
    print(model.module.weight.tolist())
dist.barrier()
dist.destroy_process_group()
