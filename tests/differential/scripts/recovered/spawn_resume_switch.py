"""mp.spawn with a `--resume` switch. One worker raises.

Run: python spawn_resume_switch.py
"""

import argparse
import os

import fault
import torch
import torch.distributed as dist


def run(rank, args):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    torch.manual_seed(0)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    start = 0
    if args.resume:
        state = torch.load("ckpt.pth")
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
        start = state["epoch"] + 1
    for epoch in range(start, 5):
        torch.manual_seed(2 * epoch + rank)
        for i, x in enumerate(torch.randn(6, 8, 4)):
            if (rank, epoch, i) == (1, 2, 3):
                fault.throw(ConnectionResetError("the feature store closed the connection"))
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
        if rank == 0:
            print("finished epoch", epoch)
            torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "ckpt.pth")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume", "-r", action="store_true", help="resume from checkpoint")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    torch.multiprocessing.spawn(run, args=(parser.parse_args(),), nprocs=2)
