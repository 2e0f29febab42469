"""A DDP script that saves with torch.save or torch.distributed.checkpoint."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from faults import die_if, is_due, note_step, write_weights


class Extra:
    """Pickled in the middle of `torch.save`."""

    def __init__(self, step):
        self.step = step

    def __reduce__(self):
        die_if("DIE_SAVING", self.step)
        if is_due("SAVE_SLOWLY", self.step):
            while not Path("go-on").exists():
                time.sleep(0.02)
        return set, ()


parser = argparse.ArgumentParser()
parser.add_argument("--save-as", default="out/ckpt_{step}.pt")
parser.add_argument("--dcp", choices=["sync", "async"])
parser.add_argument("--resume-from", help="checkpoint to go on from")
parser.add_argument("--forgetful", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
model = trained = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    trained = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
if args.dcp:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    saving_group = dist.new_group()
os.makedirs("out", exist_ok=True)

done, pending = 0, None
if args.resume_from and args.dcp:
    state = dict(zip(("model", "optim"), get_state_dict(trained, optimizer)), step=0)
    dcp.load(state, checkpoint_id=args.resume_from)
    set_state_dict(trained, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    done = state["step"]
elif args.resume_from and not args.forgetful:
    state = torch.load(args.resume_from)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]

for step in range(done + 1, 17):
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + rank))
    optimizer.zero_grad()
    trained(inputs).square().mean().backward()
    optimizer.step()
    note_step(step)
    if pending is not None:
        pending.result()
    die_if("DIE_AFTER", step)
    if is_due("DIE_WHILE_PEER_SAVES", step):
        while not Path("SAVE_SLOWLY").exists():
            time.sleep(0.02)
        os.abort()
    path = args.save_as.format(step=step)
    if step % 4 == 0 and args.dcp:
        state = dict(zip(("model", "optim"), get_state_dict(trained, optimizer)), step=step)
        if args.dcp == "async":
            pending = dcp.async_save(state, checkpoint_id=path, process_group=saving_group)
        else:
            dcp.save({**state, f"extra{rank}": Extra(step)}, checkpoint_id=path)
    elif step % 4 == 0 and rank == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step, "extra": Extra(step)}
        torch.save(state, path)

if pending is not None:
    pending.result()
write_weights(model)
if "RANK" in os.environ:
    dist.destroy_process_group()
    os._exit(0)  # a gloo thread that frees the last collective's tensors as Python shuts down aborts the process
