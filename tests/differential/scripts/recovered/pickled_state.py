"""Keeps its whole state in a pickle, and picks it up by itself.

Run: python pickled_state.py
"""

import pickle
from pathlib import Path

import fault
import torch

STATE = Path("state.pkl")
torch.manual_seed(0)
ratings = torch.rand(6, 5)
users, items = torch.randn(6, 2, requires_grad=True), torch.randn(2, 5, requires_grad=True)
sweep = 0
if STATE.exists():
    sweep, *factors = pickle.loads(STATE.read_bytes())
    users.data, items.data = map(torch.tensor, factors)
optimizer = torch.optim.SGD([users, items], lr=0.05)
while sweep < 6:
    for user in range(6):
        if (sweep, user) == (3, 2):
            fault.kill()
        optimizer.zero_grad()
        (users[user] @ items - ratings[user]).square().sum().backward()
        optimizer.step()
    sweep += 1
    print(sweep, (users @ items - ratings).norm().item())
    STATE.write_bytes(pickle.dumps((sweep, users.tolist(), items.tolist())))
