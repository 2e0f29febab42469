"""A trainer class that loads its snapshot if there is one, and appends to a JSONL log. A read fails.

Run: torchrun --nproc-per-node=1 snapshot_class.py
"""

import errno
import json
import os

import fault
import torch


class Trainer:
    def __init__(self, path):
        torch.manual_seed(0)
        self.path, self.epochs_run = path, 0
        self.model = torch.nn.Linear(5, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)
        if os.path.exists(path):
            snapshot = torch.load(path)
            self.model.load_state_dict(snapshot["MODEL_STATE"])
            self.optimizer.load_state_dict(snapshot["OPTIMIZER_STATE"])
            self.epochs_run = snapshot["EPOCHS_RUN"]

    def step(self, index):
        if index == 21:
            fault.throw(OSError(errno.EIO, "Input/output error"))
        x = torch.randn(8, 5, generator=torch.Generator().manual_seed(index))
        loss = self.model(x).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with open("log.jsonl", "a") as log:
            log.write(json.dumps({"step": index, "loss": loss.item()}) + "\n")

    def train(self, epochs):
        for epoch in range(self.epochs_run, epochs):
            for index in range(6 * epoch, 6 * epoch + 6):
                self.step(index)
            state = {"MODEL_STATE": self.model.state_dict(), "OPTIMIZER_STATE": self.optimizer.state_dict()}
            torch.save({**state, "EPOCHS_RUN": epoch + 1}, self.path + ".tmp")
            os.replace(self.path + ".tmp", self.path)


Trainer("snapshot.pt").train(6)
