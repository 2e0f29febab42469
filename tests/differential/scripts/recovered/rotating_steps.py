"""Counts steps, keeps the last two checkpoints with the random state, and resumes from the newest. It segfaults.

Run: python rotating_steps.py
"""

from pathlib import Path

import fault
import torch

folder = Path("../scratch/checkpoints")
folder.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
step = 0
if saved := sorted(folder.glob("step_*.pt")):
    state = torch.load(saved[-1])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["rng"])
    step = state["step"]

while step < 60:
    step += 1
    if step == 34:
        fault.segfault()
    loss = model(torch.randn(8, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
    if step % 10 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
        torch.save({**state, "step": step}, folder / f"step_{step:06}.pt")
        for old in sorted(folder.glob("step_*.pt"))[:-2]:
            old.unlink()
