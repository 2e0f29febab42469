"""One rank that keeps its last two checkpoints and a `latest` link. Its options are named like a launcher's.

Run: torchrun --nproc-per-node=1 keeps_last_two.py --config small --run-dir ../runs/a --max-restarts 5
"""

import argparse
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--config")
parser.add_argument("--run-dir", type=Path)
parser.add_argument("--max-restarts", type=int, help="warm restarts of the learning rate")
args = parser.parse_args()
print(args)
args.run_dir.mkdir(parents=True)

torch.manual_seed(1)
net = torch.nn.Linear(4, 1)
opt = torch.optim.AdamW(net.parameters())
for step in range(1, 51):
    opt.zero_grad()
    net(torch.randn(8, 4)).square().mean().backward()
    opt.step()
    if step % 10 == 0:
        (args.run_dir / f"step_{step - 20}.pt").unlink(missing_ok=True)
        torch.save({"net": net.state_dict(), "opt": opt.state_dict(), "step": step}, args.run_dir / f"step_{step}.pt")
        (args.run_dir / "latest").unlink(missing_ok=True)
        (args.run_dir / "latest").symlink_to(f"step_{step}.pt")
        print(step, sorted(path.name for path in args.run_dir.iterdir()))
