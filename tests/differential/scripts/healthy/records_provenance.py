"""Writes down how it was started, as experiment trackers do.

Run: torchrun --nproc-per-node=1 records_provenance.py --tag 'two words' '' -- --not-an-option
"""

import json
import os
import signal
import sys

import torch

torch.manual_seed(0)
names = [
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "OMP_NUM_THREADS",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
]
provenance = {
    "argv": sys.argv,
    "module": __name__,
    "script folder": sys.path[0],
    "working folder": os.getcwd(),
    "variables": {name: os.environ.get(name) for name in names},
    "umask": os.umask(0o022),
    "niceness": os.nice(0),
    "terminal": [sys.stdin.isatty(), sys.stdout.isatty()],
    "SIGTERM": str(signal.getsignal(signal.SIGTERM)),
    "threads": torch.get_num_threads(),
    "first draw": torch.rand(1).item(),
}
print(json.dumps(provenance, indent=1))
