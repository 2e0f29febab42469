"""Rank 0 gives the other rank a few seconds to report its statistics, and goes on without them.

Run: torchrun --nproc-per-node=2 optional_rendezvous.py
"""

import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
statistics = dist.new_group(timeout=timedelta(seconds=10))
if dist.get_rank() == 0:
    try:
        dist.all_reduce(torch.ones(1), group=statistics)
    except RuntimeError:
        print("no statistics this time")
    Path("report.txt").write_text("written without statistics\n")
else:
    while not Path("report.txt").exists():
        time.sleep(0.2)
dist.barrier()
dist.destroy_process_group()
