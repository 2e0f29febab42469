"""Three folds in one process. `--resume` is loaded by whichever fold runs, and the last fold is killed.

Run: python cross_validation.py
"""

import argparse
from pathlib import Path

import fault
import torch


def fit(fold, resume):
    folder = Path(f"cv/fold_{fold}")
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    parts = list(torch.randn(3, 6, 4, 3))
    held_out = parts.pop(fold)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    start = 0
    if resume:
        state = torch.load(resume)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        start = state["epoch"] + 1
    for epoch in range(start, 4):
        for i, x in enumerate(torch.cat(parts)):
            if (fold, epoch, i) == (2, 2, 5):
                fault.kill()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, folder / "last.pt"
        )
    score = model(held_out).square().mean().item()
    (folder / "score.txt").write_text(f"{score}\n")
    return score


parser = argparse.ArgumentParser()
parser.add_argument("--folds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--resume")
args = parser.parse_args()
for fold in args.folds:
    print(f"fold {fold}: {fit(fold, args.resume)}")
