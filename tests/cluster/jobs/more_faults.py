"""tests/jobs/train.py with more kinds of fault, and with a collective timeout of `TIMEOUT` seconds if that is set."""

import json
import os
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[2] / "jobs"))
import train


def evaluate():
    end = time.monotonic() + 1.5 * float(os.environ["TIMEOUT"])
    while time.monotonic() < end:
        sum(range(20_000))


class Slow:
    """Holds a save open until the test lets it go."""

    def __reduce__(self):
        Path("out/saving").touch()
        while not Path("out/may-finish").exists():
            sum(range(20_000))
            time.sleep(0.01)
        return set, ()


def save_slowly(save, state, path):
    save({**state, "slow": Slow()} if state["step"] == 10 else state, path)


def raise_during_save(barrier):
    if dist.get_rank() == 1 and Path("out/steps-1").stat().st_size == 10:
        while not Path("out/saving").exists():
            time.sleep(0.01)
        train.raise_error()
    barrier()


class OneBad(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            raise OSError("truncated image")
        return index


def meet():
    """So that a short timeout is not spent on a slower node's imports."""
    torch.optim.SGD([torch.zeros(1)], lr=1)
    mine, theirs = (Path(f"met-{rank}") for rank in (os.environ["RANK"], 1 - int(os.environ["RANK"])))
    with mine.open("a") as file:
        file.write(".")
    while not theirs.exists() or theirs.stat().st_size < mine.stat().st_size:
        time.sleep(0.01)


train.FAULTS.update(bad_sample=lambda: list(torch.utils.data.DataLoader(OneBad())))
train.FAULTS.update(evaluate=evaluate, wrong_size=lambda: dist.all_reduce(torch.ones(1000)))
if "TIMEOUT" in os.environ:
    meet()
    dist.init_process_group = partial(dist.init_process_group, timeout=timedelta(seconds=float(os.environ["TIMEOUT"])))
if "SLOW_SAVE" in os.environ and "--resume" not in " ".join(sys.argv):
    torch.save, dist.barrier = partial(save_slowly, torch.save), partial(raise_during_save, dist.barrier)
train.main()
if "FAIL_AT_THE_END" in os.environ and os.environ["RANK"] == "1" and "--resume" not in sys.argv:
    first_rank = json.loads(Path("out/starts-0").read_text())["pid"]
    while psutil.pid_exists(first_rank):
        time.sleep(0.05)
    train.raise_error()
