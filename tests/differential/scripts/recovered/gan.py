"""A GAN with two optimizers, one checkpoint for both and a picture each epoch. It is killed between their steps.

Run: python gan.py
"""

import argparse
import os

import fault
import torch
from PIL import Image
from torch.nn.functional import softplus

parser = argparse.ArgumentParser()
parser.add_argument("--resume", help="checkpoint to go on from")
opt = parser.parse_args()
os.makedirs("samples", exist_ok=True)

torch.manual_seed(0)
G, D = torch.nn.Linear(2, 16), torch.nn.Linear(16, 1)
opt_G, opt_D = torch.optim.Adam(G.parameters(), 0.01), torch.optim.Adam(D.parameters(), 0.01)
everything = {"G": G, "D": D, "opt_G": opt_G, "opt_D": opt_D}
state = torch.load(opt.resume) if opt.resume else {"epoch": -1}
for key in everything.keys() & state.keys():
    everything[key].load_state_dict(state[key])

for epoch in range(state["epoch"] + 1, 5):
    torch.manual_seed(epoch)
    for i in range(8):
        fake = G(torch.randn(8, 2))
        opt_D.zero_grad()
        (softplus(D(fake.detach())) + softplus(-D(torch.rand(8, 16)))).mean().backward()
        opt_D.step()
        if (epoch, i) == (3, 4):
            fault.kill()
        opt_G.zero_grad()
        softplus(-D(fake)).mean().backward()
        opt_G.step()
    Image.fromarray((255 * fake.sigmoid()).byte().numpy()).save(f"samples/{epoch}.png")
    torch.save({"epoch": epoch, **{key: part.state_dict() for key, part in everything.items()}}, "gan.pt")
