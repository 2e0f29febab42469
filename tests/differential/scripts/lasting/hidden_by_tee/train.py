import torch

w = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=50)
for step in range(100):
    loss = w.square().sum()
    assert loss.isfinite(), "the loss is not finite"
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
