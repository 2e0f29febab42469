"""Every rank rejects an option's value before the first step.

Run: torchrun --nproc-per-node=2 unknown_optimizer.py --optimizer adamm
Error: ValueError: unknown optimizer adamm
"""

import argparse

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--optimizer")
args = parser.parse_args()
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    print("building the model")
dist.barrier()
optimizers = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
if args.optimizer not in optimizers:
    raise ValueError(f"unknown optimizer {args.optimizer}")
