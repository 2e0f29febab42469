"""Steps until a file named `finish` appears, and saves and dies by SIGKILL at one named `crash`."""

import argparse
import os
import signal
import time

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
step = 0
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
while not os.path.exists("finish"):
    optimizer.step()
    step += 1
    if os.path.exists("crash"):
        os.remove("crash")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, f"step_{step}.pt")
        optimizer.step()
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05)
print(step)
