"""A longer training with DataLoader workers, which notes each launch before it imports anything heavy.

Run: torchrun --nproc-per-node=1 notes_each_launch.py
"""

import sys
import time

print("starting")
with open("launches.txt", "a") as launches:
    launches.write(" ".join(sys.argv) + "\n")


def main():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(80, 4), batch_size=4, shuffle=True, num_workers=2)
    for epoch in range(5):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            time.sleep(0.2)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
        print("epoch", epoch)


main()
