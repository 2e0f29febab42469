"""An ordinary DDP script with resumable state. `--fault KIND:RANK:STEP` strikes once; with `:always`, every time."""

import argparse
import ctypes
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist


def raise_error():
    raise ValueError("the loss is not finite")


def raise_in_cleanup():
    try:
        raise_error()
    finally:
        dist.destroy_process_group()


def segfault():
    ctypes.string_at(0)


def take_lock_twice():
    lock = threading.Lock()
    with lock, lock:
        pass


FAULTS = {
    "raise": raise_error,
    "raise_in_cleanup": raise_in_cleanup,
    "segv": segfault,
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "kill_launcher": lambda: (os.kill(os.getppid(), signal.SIGKILL), take_lock_twice()),
    "hang": take_lock_twice,
    "exit0": lambda: sys.exit(0),
    "exit7": lambda: os._exit(7),
    "import": lambda: __import__("a_module_that_is_not_installed"),
}


def strike(args, rank, step):
    for fault in args.fault:
        kind, at_rank, at_step, *always = fault.split(":")
        marker = args.out / f"fired-{kind}-{at_step}"
        if (rank, step) == (int(at_rank), int(at_step)) and (always or not marker.exists()):
            while args.gate and not (args.out / f"gate-{at_step}").exists():
                torch.ones(100, 100).mm(torch.ones(100, 100))
                time.sleep(0.002)
            marker.touch()
            FAULTS[kind]()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--resume")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--step-time", type=float, default=0)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--fault", action="append", default=[])
    parser.add_argument("--gate", action="store_true", help="hold each fault until out/gate-STEP exists")
    parser.add_argument("--local-rank", "--local_rank")
    args = parser.parse_args()
    args.out.mkdir(exist_ok=True)

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    done = 0
    if args.resume:
        state = torch.load(args.resume)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    with open(args.out / f"starts-{rank}", "a") as starts:
        checkpoint = os.environ.get("RANKWATCH_CHECKPOINT")
        print(
            json.dumps({"step": done, "argv": sys.argv[1:], "checkpoint": checkpoint, "pid": os.getpid()}), file=starts
        )
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    for step in torch.utils.data.DataLoader(range(done + 1, args.steps + 1), batch_size=None, num_workers=args.workers):
        strike(args, rank, step)
        inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + rank))
        loss = (parallel(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(args.step_time)
        with open(args.out / f"steps-{rank}", "a") as steps:
            steps.write(".")
        if step % args.save_every == 0:
            if rank == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state, args.out / f"step_{step}.pt")
            dist.barrier()
    if rank == 0:
        (args.out / "weights").write_text(repr([weights.tolist() for weights in model.parameters()]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
