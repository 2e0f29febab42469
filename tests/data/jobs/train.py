"""Train on the WebP files in ./images, or on the shards given. It resumes from ./last.pt, and knows nothing of us."""

import argparse
import ctypes
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler


def first_time(name):
    """Whether no process of any attempt has come here before."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Images(Dataset):
    def __init__(self, fault):
        self.fault = fault
        self.paths = sorted(Path("images").iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        pixels = torch.from_numpy(numpy.array(image)).permute(2, 0, 1).float()
        if index == 5:
            self.misbehave()
        return self.crop(pixels, index).mean((1, 2)) / 255, index

    def crop(self, pixels, index):
        # Stands for an unseeded draw that now and then comes out as zero: it hits another sample in each attempt.
        unlucky = self.fault == "crop" and index in (3, 9) and first_time(f"crop-{index}")
        pixels = pixels[:, : 0 if unlucky else random.randint(4, 16)]
        return torch.nn.functional.interpolate(pixels[None], size=(8, 8), mode="bilinear")[0]

    def misbehave(self):
        if self.fault == "segfault" and first_time("fired"):
            ctypes.string_at(0)
        elif self.fault == "kill" and first_time("fired"):
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.fault == "stuck" and first_time("fired"):
            ctypes.PyDLL(None).pause()  # holds the GIL
        elif self.fault == "shm":
            raise RuntimeError("unable to write to file </torch_1_2_0>: No space left on device (28)")
        elif self.fault == "torn_tensor":
            Path("sample.pt").write_bytes(b"PK\x03\x04 and no more")
            torch.load("sample.pt")


def make_loader(options):
    workers = {"num_workers": options.workers, "multiprocessing_context": options.start_method}
    if options.shards:
        import webdataset

        dataset = webdataset.WebDataset(options.shards, shardshuffle=False).decode()
        return DataLoader(dataset.map(lambda sample: (torch.ones(3), sample["cls"])), batch_size=2, **workers)
    dataset = Images(options.fault)
    sampler = DistributedSampler(dataset, shuffle=False) if dist.is_initialized() else None
    return DataLoader(dataset, batch_size=2, sampler=sampler, **workers)


def train(options, model, optimizer, loader):
    start = 0
    if options.save and os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["step"]
    step = start
    for _ in range(options.epochs):
        for inputs, indices in loader:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            step += 1
            with open(f"batches-{os.environ.get('RANK', 0)}", "a") as file:
                print(*indices.tolist(), file=file)
            if options.save:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "last.pt")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--start-method")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--fault")
    parser.add_argument("--shards", nargs="+")
    parser.add_argument("--save", action="store_true")
    parser.add_argument("--catch", choices=["exit", "survive", "survive_then_fail"])
    options = parser.parse_args()
    model = torch.nn.Linear(3, 1)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if options.fault:  # a worker that loads ahead could else fail before a lone process counts as a rank
        optimizer.step()
    try:
        train(options, model, optimizer, make_loader(options))
    except OSError:
        if not options.catch:
            raise
        traceback.print_exc()
        if options.catch == "exit":
            sys.exit(1)
    if options.catch == "survive_then_fail":
        raise KeyError("accuracy")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
