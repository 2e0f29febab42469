"""Steps until a file named `finish` appears, and dies by SIGKILL at one named `crash`."""

import os
import signal
import time

import torch

optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
while not os.path.exists("finish"):
    optimizer.step()
    if os.path.exists("crash"):
        os.remove("crash")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05)
