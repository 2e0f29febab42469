"""Extracts features with torch.save, which look like checkpoints, and has a child program list each shard.

Run: torchrun --nproc-per-node=1 feature_shards.py
"""

import os
import subprocess

import fault
import torch

os.makedirs("features", exist_ok=True)
torch.manual_seed(0)
backbone = torch.nn.Linear(8, 4).requires_grad_(False)
for shard, batch in enumerate(torch.randn(6, 16, 8)):
    if shard == 4:
        fault.kill()
    torch.save({"features": backbone(batch)}, f"features/shard_{shard}.pt")
    subprocess.run(f"wc -c features/shard_{shard}.pt >> manifest.txt", shell=True, check=True)
