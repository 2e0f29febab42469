"""Saves, and then validates every other epoch with a typo. Each resume would get past one validation.

Run: python typo_in_validation.py
Error: KeyError: 'top_1'
"""

import os

import torch


def validate():
    metrics = {"top1": (model(batches[0]).argmax(1) == 0).float().mean()}
    print("accuracy", metrics["top_1"])


torch.manual_seed(0)
model, batches = torch.nn.Linear(3, 2), torch.randn(5, 8, 3)
optimizer = torch.optim.Adam(model.parameters())
done = 0
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["epoch"]
for epoch in range(done + 1, 5):
    for x in batches:
        optimizer.zero_grad()
        model(x).logsumexp(1).mean().backward()
        optimizer.step()
    print("epoch", epoch)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
    if epoch % 2 == 0:
        validate()
