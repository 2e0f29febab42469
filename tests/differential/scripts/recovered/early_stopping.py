"""Early stopping whose patience is in the checkpoint, with the best weights as safetensors and scores in SQLite.

Run: python early_stopping.py
"""

import os
import sqlite3

import fault
import torch
from safetensors.torch import load_file, save_file

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
progress = {"epoch": 0, "best": float("inf"), "waited": 0}
if os.path.isfile("state.pt"):
    state = torch.load("state.pt")
    model.load_state_dict(state.pop("model"))
    optimizer.load_state_dict(state.pop("optimizer"))
    progress = state
database = sqlite3.connect("scores.db", isolation_level=None)
database.execute("create table if not exists scores (epoch integer primary key, loss real)")

while progress["waited"] < 4:
    for batch in range(5):
        if (progress["waited"], batch) == (2, 3):
            fault.throw(BrokenPipeError(32, "Broken pipe"))
        optimizer.zero_grad()
        (model(torch.ones(1)) - 2).square().sum().backward()
        optimizer.step()
    loss = (model.weight - 0.9).square().item()
    database.execute("insert or replace into scores values (?, ?)", (progress["epoch"], loss))
    progress.update(epoch=progress["epoch"] + 1, waited=progress["waited"] + 1)
    if loss < progress["best"]:
        progress.update(best=loss, waited=0)
        save_file(model.state_dict(), "best.safetensors")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **progress}, "state.pt")
print("stopped after", progress["epoch"], "epochs with", load_file("best.safetensors")["weight"].item())
