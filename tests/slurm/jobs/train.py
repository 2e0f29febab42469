"""A small DDP job that takes its rank from torchrun or from SLURM, and leaves a trace of what happened to it."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--fault", choices=["exception", "oom", "ecc"], help="strikes the last rank once, at step 8")
parser.add_argument("--endless", action="store_true", help="in the first allocation, idle along from step 7 on")
parser.add_argument("--on-warning", choices=["save", "exit", "requeue"])
parser.add_argument("--slow-start", type=float, default=0, help="seconds, in the first allocation")
parser.add_argument("--warning", default="SIGUSR1")
args = parser.parse_args()


def note(text):
    with open("trace", "a") as trace:
        trace.write(text + "\n")


def strike():
    Path("struck").touch()
    if args.fault == "oom":
        hoard = []
        while len(hoard) < 64:  # a bound, in case nothing enforces --mem
            hoard.append(b"x" * (64 << 20))
    if args.fault == "ecc":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    raise ValueError("a bad batch")


def save(step):
    if rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, f"step_{step}.pt")
        note(f"saved {step}")
    dist.barrier()


if "RANK" not in os.environ:
    first = subprocess.getoutput("scontrol show hostnames $SLURM_JOB_NODELIST").split()[0]
    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"], MASTER_ADDR=first)
    os.environ["MASTER_PORT"] = str(15000 + int(os.environ["SLURM_JOB_ID"]))
warnings = []
if args.on_warning:
    signal.signal(signal.Signals[args.warning], lambda *_: (warnings.append(1), note(f"rank {rank} warned")))

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
step = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
parallel = torch.nn.parallel.DistributedDataParallel(model)
endless = args.endless and "SLURM_RESTART_COUNT" not in os.environ
last = step + args.steps if args.endless else args.steps
note(f"rank {rank} of {ranks} began at {step} on {os.environ.get('SLURMD_NODENAME')}")
time.sleep(args.slow_start * endless)

while endless or step < last:
    step += 1
    if args.fault and step == 8 and rank == ranks - 1 and not Path("struck").exists():
        strike()
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step * ranks + rank))
    optimizer.zero_grad()
    (parallel(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    warned = torch.tensor(len(warnings))
    dist.all_reduce(warned, dist.ReduceOp.MIN)
    if warned:
        warnings.clear()
        save(step)
        if args.on_warning == "exit":
            sys.exit()
        if args.on_warning == "requeue" and rank == 0:
            subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
    elif endless and step >= 7:
        time.sleep(0.25)
    elif args.save_every and step % args.save_every == 0:
        save(step)

if rank == 0:
    Path("weights").write_text(repr([weights.tolist() for weights in model.parameters()]))
dist.destroy_process_group()
