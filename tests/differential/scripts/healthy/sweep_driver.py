"""A driver runs each trial in a process and records it in SQLite. One trial diverges, as trials do.

Run: python sweep_driver.py
"""

import sqlite3
import subprocess
import sys


def trial(lr):
    import torch

    w = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=lr)
    for _ in range(20):
        optimizer.zero_grad()
        loss = w.square().sum()
        if loss > 1e6:
            raise FloatingPointError("the loss diverged")
        loss.backward()
        optimizer.step()
    print(loss.item())


def sweep():
    database = sqlite3.connect("trials.db")
    database.execute("create table trials (lr real, loss real)")
    for lr in (5.0, 0.1):
        done = subprocess.run([sys.executable, __file__, str(lr)], stdout=subprocess.PIPE, text=True)
        with database:
            database.execute("insert into trials values (?, ?)", (lr, None if done.returncode else float(done.stdout)))
    print("best:", *database.execute("select lr, min(loss) from trials"))


if len(sys.argv) > 1:
    trial(float(sys.argv[1]))
else:
    sweep()
