"""Accelerate with gradient accumulation, and automatically named and limited checkpoints.

Run: accelerate launch --cpu --num_processes=1 accelerate_launch.py
"""

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed

set_seed(0)
project = ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(gradient_accumulation_steps=2, project_config=project)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(4):
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(batch).abs().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}: {loss.item():.5f}")
    accelerator.save_state()
accelerator.end_training()
