"""DDP that saves weights each epoch. After the last one, rank 0 puts a tensor into its JSON summary.

Run: torchrun --nproc-per-node=2 summary_not_json.py
Error: Object of type Tensor is not JSON serializable
"""

import json

import torch
import torch.distributed as dist


def train(model, epochs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(epochs):
        for x in torch.randn(5, 8, 4):
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print("epoch", epoch)
            torch.save(model.module.state_dict(), "weights.pt")
    return loss


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
final_loss = train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), epochs=4)
if dist.get_rank() == 0:
    print(json.dumps({"loss": final_loss}))
dist.barrier()
dist.destroy_process_group()
