"""Files that are saved over in place: one has a second name, one is private, one is reached through a link.

Run: python published_links.py
"""

import os

import torch
from safetensors.torch import save_file

torch.manual_seed(0)
model = torch.nn.Linear(3, 3)
optimizer = torch.optim.RMSprop(model.parameters())
os.makedirs("../bulk")
os.makedirs("serving")
os.symlink("../bulk/state.pt", "state.pt")
for epoch in range(3):
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pt")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "state.pt")
    save_file(model.state_dict(), "model.safetensors")
    if epoch == 0:
        os.link("model.pt", "serving/current.pt")
        os.chmod("state.pt", 0o600)
    print(epoch, torch.load("serving/current.pt")["bias"].tolist(), os.stat("model.pt").st_nlink)
