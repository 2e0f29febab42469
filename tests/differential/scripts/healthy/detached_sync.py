"""A rank starts a sync program in a session of its own, to outlive the job.

Run: torchrun --nproc-per-node=1 detached_sync.py
"""

import subprocess
import sys

import torch

SYNC = "import shutil, time; time.sleep(15); shutil.copy('embedding.pt', '../embedding.pt')"

torch.manual_seed(0)
table = torch.nn.Embedding(10, 4, sparse=True)
optimizer = torch.optim.SparseAdam(table.parameters())
for _ in range(10):
    optimizer.zero_grad()
    table(torch.randint(10, (4,))).square().sum().backward()
    optimizer.step()
torch.save(table.state_dict(), "embedding.pt")
subprocess.Popen(
    [sys.executable, "-c", SYNC], start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
)
print("sync started")
