"""Fine-tuning in which `--load-checkpoint` only gives the first weights. It saves weights alone.

Run: python from_pretrained.py --load-checkpoint base.safetensors
"""

import argparse
import os

import fault
import torch
from safetensors.torch import load_file, save_file

parser = argparse.ArgumentParser()
parser.add_argument("--load-checkpoint", required=True)
args = parser.parse_args()

if not os.path.exists("base.safetensors"):  # stands for a download
    save_file({"weight": torch.ones(1, 4), "bias": torch.zeros(1)}, "base.safetensors")
model = torch.nn.Linear(4, 1)
model.load_state_dict(load_file(args.load_checkpoint))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(0)
for epoch in range(5):
    for i, x in enumerate(torch.randn(6, 8, 4)):
        if (epoch, i) == (3, 2):
            fault.kill()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    save_file(model.state_dict(), "tuned.safetensors")
    print(epoch, model.weight.norm().item())
