"""Three gloo ranks, of which rank 1 fails in the way that the first argument names."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

FAULT = sys.argv[1]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if FAULT == "bad_sample" and index == 4 and os.environ["RANK"] == "1":
            open("images/0004.jpg").close()
        return torch.ones(2)


def fail():
    if FAULT == "exception" or (FAULT == "first_time" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"):
        raise ValueError("the loss is not finite")
    if FAULT == "segfault":
        ctypes.string_at(0)
    if FAULT == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if FAULT == "leaves":
        os._exit(0)
    if FAULT == "late":
        time.sleep(600)


@record
def main():
    dist.init_process_group("gloo")
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=15)) if FAULT == "late" else None
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=1)):
        if step == 4 and dist.get_rank() == 1:
            fail()
        dist.all_reduce(batch, group=group)
        if dist.get_rank() == 0:
            print(f"step {step} loss {batch.mean():.3f}", flush=True)
    dist.destroy_process_group()


main()
