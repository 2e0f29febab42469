"""Trains to the end with no checkpoint, and then saves into a folder that does not exist.

Run: python export_folder_missing.py
Error: Parent directory models does not exist
"""

import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4)
for epoch in range(4):
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print("epoch", epoch)
torch.save(model.state_dict(), "models/final.pt")
