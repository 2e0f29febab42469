"""Three seeds write the same checkpoint in turn, and add their scores to one table.

Run: python seeds_share_a_file.py
"""

import argparse

import fault
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()

for seed in (11, 22, 33):
    torch.manual_seed(seed)
    model, batches = torch.nn.Linear(3, 1), torch.randn(5, 8, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    first = 0
    if args.resume:
        state = torch.load(args.resume)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epoch"] + 1
    for epoch in range(first, 4):
        for i, x in enumerate(batches):
            if (seed, epoch, i) == (22, 2, 3):
                fault.throw(OSError(116, "Stale file handle"))
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "checkpoint.pt")
    with open("scores.tsv", "a") as table:
        print(seed, model(batches).square().mean().item(), sep="\t", file=table)
