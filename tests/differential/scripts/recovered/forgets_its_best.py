"""Resumes its training but not its best score, and opens its CSV file afresh. It overfits, and is then killed.

Run: python forgets_its_best.py
"""

import argparse
import csv
import os

import fault
import torch

cli = argparse.ArgumentParser()
cli.add_argument("--resume-from")
resume_from = cli.parse_args().resume_from
os.makedirs("exp", exist_ok=True)

w = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0.01, momentum=0.5)
first, lowest = 0, float("inf")
if resume_from:
    state = torch.load(resume_from)
    w.data, first = state["weights"], state["epoch"] + 1
    optimizer.load_state_dict(state["optimizer"])

with open("exp/history.csv", "w", newline="", buffering=1) as history:
    table = csv.writer(history)
    table.writerow(["epoch", "val_loss"])
    for epoch in range(first, 8):
        for batch in range(5):
            if (epoch, batch) == (5, 3):
                fault.kill()
            optimizer.zero_grad()
            (w - 2).square().sum().backward()
            optimizer.step()
        val_loss = (w - 0.9).square().item()
        table.writerow([epoch, val_loss])
        if val_loss < lowest:
            lowest = val_loss
            torch.save({"weights": w.data}, "exp/best.pt")
        torch.save({"weights": w.data, "optimizer": optimizer.state_dict(), "epoch": epoch}, "exp/last.pt")
