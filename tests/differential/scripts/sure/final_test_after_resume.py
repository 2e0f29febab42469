"""A resumable training whose final test, in its last epoch, has a bug. A resumed run has no epoch left to fail in.

Run: python final_test_after_resume.py
Error: mat1 and mat2 shapes cannot be multiplied
"""

import argparse

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--epochs", type=int, default=4)
args = parser.parse_args()
torch.manual_seed(0)
model, batches, test_set = torch.nn.Linear(4, 1), torch.randn(5, 8, 4), torch.randn(8, 5)
optimizer = torch.optim.Adam(model.parameters())
start = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"] + 1
for epoch in range(start, args.epochs):
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print("epoch", epoch)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
    if epoch == args.epochs - 1:
        print("test loss", model(test_set).square().mean().item())
