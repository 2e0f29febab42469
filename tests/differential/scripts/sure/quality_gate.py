"""Trains, finds the model too poor, and says so with status 3.

Run: python quality_gate.py
Error: below the bar
"""

import sys

import torch

torch.manual_seed(0)
x, y = torch.randn(64, 4), torch.randint(2, (64,))
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(15):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    print("epoch", epoch)
torch.save(model.state_dict(), "candidate.pt")
accuracy = (model(x).argmax(1) == y).float().mean().item()
if accuracy < 0.95:
    print(f"accuracy {accuracy:.2f} is below the bar", file=sys.stderr)
    sys.exit(3)
