import sys

import torch

batch_size = int(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adagrad(model.parameters())
for _ in range(10):
    if batch_size > 256:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")
    optimizer.zero_grad()
    model(torch.randn(batch_size, 4)).square().mean().backward()
    optimizer.step()
torch.save(model.state_dict(), f"model_bs{batch_size}.pt")
print("trained with batch size", batch_size)
