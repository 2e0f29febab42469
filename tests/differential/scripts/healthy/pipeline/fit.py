import sys

import numpy as np
import torch

x, y = torch.from_numpy(np.loadtxt(sys.argv[1], dtype="float32")).split(1, dim=1)
torch.manual_seed(0)
line = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(line.parameters(), lr=0.3)
for i in range(30):
    optimizer.zero_grad()
    loss = (line(x) - y).square().mean()
    loss.backward()
    optimizer.step()
    print(f"{i} loss {loss.item():.6f}")
torch.save(line.state_dict(), sys.argv[2])
