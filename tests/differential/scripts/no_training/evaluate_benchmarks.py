"""Two ranks evaluate on several benchmarks, and rank 0 adds each score to a CSV file.

Run: torchrun --nproc-per-node=2 evaluate_benchmarks.py
"""

import csv

import fault
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 2).eval()
for name in ("arc", "boolq", "copa", "drop"):
    correct = torch.zeros(1)
    for i, x in enumerate(torch.randn(2, 4, 8, 4)[dist.get_rank()]):
        if (dist.get_rank(), name, i) == (1, "copa", 2):
            fault.kill()
        hits = (model(x).argmax(1) == 0).sum()
        dist.all_reduce(hits)
        correct += hits
    if dist.get_rank() == 0:
        with open("leaderboard.csv", "a", newline="") as file:
            csv.writer(file).writerow([name, correct.item() / 64])
dist.barrier()
dist.destroy_process_group()
