"""A random crop comes out empty, once, in a DataLoader worker.

Run: torchrun --nproc-per-node=1 bad_crop.py
"""

import argparse

import fault
import torch


class Crops(torch.utils.data.Dataset):
    def __init__(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if (self.epoch, index) == (2, 21):
            fault.throw(ValueError("empty range for randrange() (0, 0, 0)"))
        return torch.rand(1, 6, 6, generator=torch.Generator().manual_seed(100 * self.epoch + index))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = torch.nn.Conv2d(1, 2, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    first = 0
    if args.resume:
        state = torch.load(args.resume)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epoch"] + 1
    for epoch in range(first, 4):
        for images in torch.utils.data.DataLoader(Crops(epoch), batch_size=4, num_workers=2):
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()
        print(epoch, model.bias.tolist())
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "checkpoint.pth")
