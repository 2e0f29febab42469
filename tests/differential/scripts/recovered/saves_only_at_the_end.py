"""A short training with no checkpoint, which can only start over.

Run: torchrun --nproc-per-node=1 saves_only_at_the_end.py
"""

import fault
import torch

torch.manual_seed(0)
rnn = torch.nn.GRU(2, 3)
optimizer = torch.optim.Adam(rnn.parameters())
for iteration in range(30):
    if iteration == 17:
        fault.kill()
    loss = rnn(torch.randn(5, 2))[0].square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(iteration, loss.item())
torch.save(rnn.state_dict(), "rnn.pt")
