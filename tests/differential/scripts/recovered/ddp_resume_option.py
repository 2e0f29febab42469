"""DDP in the style of the ImageNet example, with `--resume PATH`. Rank 1 is killed.

Run: torchrun --nproc-per-node=2 ddp_resume_option.py --epochs 5
"""

import argparse

import fault
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main(args):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(64, 8), torch.randint(3, (64,)))
    sampler = DistributedSampler(data)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    parts = {"state_dict": model, "optimizer": optimizer, "scheduler": scheduler}
    if args.resume:
        checkpoint = torch.load(args.resume)
        args.start_epoch = checkpoint["epoch"]
        for key, part in parts.items():
            part.load_state_dict(checkpoint[key])
    for epoch in range(args.start_epoch, args.epochs):
        sampler.set_epoch(epoch)
        for i, (x, y) in enumerate(DataLoader(data, batch_size=8, sampler=sampler)):
            if (dist.get_rank(), epoch, i) == (1, 3, 2):
                fault.kill()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss.item():.6f}")
            torch.save(
                {"epoch": epoch + 1, **{key: part.state_dict() for key, part in parts.items()}}, "checkpoint.pth.tar"
            )


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--start-epoch", type=int, default=0)
parser.add_argument("--resume", default="", metavar="PATH")
dist.init_process_group("gloo")
main(parser.parse_args())
dist.barrier()
dist.destroy_process_group()
