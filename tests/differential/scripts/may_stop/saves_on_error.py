"""On any exception it saves the batch and a checkpoint, whose epoch is not finished, and raises again.

Run: python saves_on_error.py
"""

import argparse

import fault
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
torch.manual_seed(0)
model, batches = torch.nn.Linear(3, 1), torch.randn(8, 4, 3)
optimizer = torch.optim.Adam(model.parameters())
start = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["epoch"] + 1


def save(name):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, name)


try:
    for epoch in range(start, 5):
        for i, x in enumerate(batches):
            if (epoch, i) == (2, 4):
                fault.throw(RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"))
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        save("latest.pt")
except Exception:
    torch.save(x.clone(), "failed_batch.pt")
    save("interrupted.pt")
    raise
print(model.bias.item())
