"""Accelerate, with automatic checkpoint names and a limit of one, so that each save first deletes the last."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from faults import die_if, note_step, write_weights


class Progress:
    step = 0

    def state_dict(self):
        die_if("DIE_SAVING", self.step)
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


parser = argparse.ArgumentParser()
parser.add_argument("--resume_from_checkpoint", default=None, help="If the training should continue from a folder.")
parser.add_argument("--keep", type=int, default=1)
parser.add_argument("--first-number", type=int, default=0)
args = parser.parse_args()

project = ProjectConfiguration(
    "out", automatic_checkpoint_naming=True, total_limit=args.keep, iteration=args.first_number
)
accelerator = Accelerator(cpu=True, project_config=project)
set_seed(0, device_specific=True)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
trained, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.03))
progress = Progress()
accelerator.register_for_checkpointing(progress)
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)

while progress.step < 16:
    progress.step += 1
    optimizer.zero_grad()
    accelerator.backward(trained(torch.randn(8, 4)).square().mean())
    optimizer.step()
    note_step(progress.step)
    die_if("DIE_AFTER", progress.step)
    if progress.step % 4 == 0:
        accelerator.save_state()
write_weights(model)
accelerator.end_training()
