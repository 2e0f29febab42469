import argparse
from pathlib import Path

import fault
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--output-dir", type=Path)
parser.add_argument("--resume", type=Path)
args = parser.parse_args()

torch.manual_seed(0)
batches = torch.randn(6, 8, 3)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.NAdam(model.parameters())
done = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["epoch"]
for epoch in range(done + 1, 5):
    for i, x in enumerate(batches):
        if (epoch, i) == (3, 2):
            fault.kill()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print("epoch", epoch)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
    torch.save(state, args.output_dir / f"epoch_{epoch}.pt")
(args.output_dir / "weights.txt").write_text(f"{model.weight.tolist()}\n")
