"""Trains on a DataLoader whose workers, or the loop itself, use up whatever the options say."""

import argparse
import os
import resource
import signal
import time

import torch

MIB = 1 << 20

parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=4)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--step-seconds", type=float, default=0.0)
parser.add_argument("--cache-mib", type=int, default=0, help="what each worker's cache grows to")
parser.add_argument("--leak-mib", type=float, default=0, help="what the rank keeps of each step")
parser.add_argument("--sample-mib", type=int, default=0)
parser.add_argument("--own-collate", action="store_true")
parser.add_argument("--keep-batches", action="store_true")
parser.add_argument("--open-files", type=int)
parser.add_argument("--iterable", action="store_true")
parser.add_argument("--kill-worker-at", type=int)
parser.add_argument("--save-every", type=int)
parser.add_argument("--resume")
options = parser.parse_args()
if options.open_files:
    resource.setrlimit(resource.RLIMIT_NOFILE, (options.open_files, options.open_files))


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.cache = []

    def __len__(self):
        return options.steps

    def __getitem__(self, index):
        if index == options.kill_worker_at:
            os.kill(os.getpid(), signal.SIGKILL)
        while len(self.cache) * 10 < options.cache_mib:
            self.cache.append(b"x" * (10 * MIB))
            time.sleep(0.05)
        return torch.ones(max(4, options.sample_mib * MIB // 4))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        samples = Samples()
        return (samples[index] for index in range(options.steps))


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step, kept = 0, []
if options.resume:
    saved = torch.load(options.resume)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
extra = {"prefetch_factor": 2, "persistent_workers": True} if options.workers else {}
if options.own_collate:
    extra["collate_fn"] = torch.stack
loader = torch.utils.data.DataLoader(Stream() if options.iterable else Samples(), num_workers=options.workers, **extra)
print(f"starting at step {step}", flush=True)
for batch in loader:
    model(batch[:, :4]).sum().backward()
    optimizer.step()
    step += 1
    kept.append(batch if options.keep_batches else b"x" * int(options.leak_mib * MIB))
    time.sleep(options.step_seconds)
    if options.save_every and step % options.save_every == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, f"step_{step}.pt")
    if step == options.steps:
        break
print(f"finished at step {step}", flush=True)
