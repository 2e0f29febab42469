"""mp.spawn, with gradients averaged by hand and a file from each rank.

Run: python spawn_workers.py
"""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def worker(rank, world_size):
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    w = torch.zeros(5, requires_grad=True)
    for _ in range(20):
        x = torch.randn(16, 5)
        (x @ w - x.sum(1)).square().mean().backward()
        dist.all_reduce(w.grad)
        with torch.no_grad():
            w -= 0.05 * w.grad / world_size
        w.grad = None
    torch.save(w.detach(), f"weights_rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    mp.spawn(worker, args=(2,), nprocs=2)
    print("ranks agree:", torch.equal(torch.load("weights_rank0.pt"), torch.load("weights_rank1.pt")))
