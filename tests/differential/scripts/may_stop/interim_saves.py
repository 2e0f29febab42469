"""Saves after each epoch and also within it, but always resumes at the next epoch.

Run: python interim_saves.py
"""

import argparse

import fault
import torch


def save(path):
    torch.save({"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(48, 4), batch_size=4)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
start_epoch = 0
if args.resume:
    checkpoint = torch.load(args.resume)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    start_epoch = checkpoint["epoch"] + 1
for epoch in range(start_epoch, 4):
    for i, x in enumerate(loader):
        if (epoch, i) == (2, 7):
            fault.kill()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if i % 5 == 4:
            save("interim.pt")
    save(f"epoch_{epoch}.pt")
    print(epoch, model.bias.item())
