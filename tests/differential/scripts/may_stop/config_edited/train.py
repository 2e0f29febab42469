"""While this runs, its user edits the YAML file for the next experiment. Then it is killed.

Run: python train.py
Meanwhile: until [ -e last.pt ]; do sleep 0.1; done; sed -i 's/target: 1.0/target: -7.0/' config.yaml
"""

import time
from pathlib import Path

import fault
import torch
import yaml

config = yaml.safe_load(Path("config.yaml").read_text())
w = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.Adam([w], lr=0.02)
start = 0
if Path("last.pt").exists():
    state = torch.load("last.pt")
    w.data, start = state["model"], state["epoch"] + 1
    optimizer.load_state_dict(state["optimizer"])
for epoch in range(start, config["epochs"]):
    for i in range(5):
        if (epoch, i) == (3, 3):
            fault.kill()
        optimizer.zero_grad()
        (w - config["target"]).square().sum().backward()
        optimizer.step()
        time.sleep(0.2)
    print(epoch, w.item())
    torch.save({"model": w.data, "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
