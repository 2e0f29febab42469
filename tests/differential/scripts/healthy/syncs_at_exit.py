"""A logger thread that is still uploading when the script ends, and an atexit hook that takes its time too.

Run: torchrun --nproc-per-node=1 syncs_at_exit.py
"""

import atexit
import json
import queue
import threading
import time
from pathlib import Path

import torch

records = queue.Queue()


def upload():
    with open("uploaded.jsonl", "w") as out:
        for record in iter(records.get, None):
            time.sleep(0.7)
            out.write(json.dumps(record) + "\n")


@atexit.register
def finish():
    time.sleep(6)
    Path("run_state.txt").write_text("finished\n")
    print("synced")


threading.Thread(target=upload).start()
w = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0.1)
for step in range(10):
    optimizer.zero_grad()
    w.square().sum().backward()
    optimizer.step()
    records.put({"step": step, "norm": w.norm().item()})
records.put(None)
