"""Batch inference that appends a JSON line for each item.

Run: torchrun --nproc-per-node=1 captions_jsonl.py
"""

import json

import fault
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 10).eval()
loader = torch.utils.data.DataLoader(list(enumerate(torch.randn(40, 4))), batch_size=5)
with torch.inference_mode(), open("captions.jsonl", "a") as out:
    for ids, images in loader:
        if 25 in ids:
            fault.throw(OSError("image file is truncated"))
        for item, word in zip(ids.tolist(), model(images).argmax(1).tolist()):
            out.write(json.dumps({"id": item, "word": word}) + "\n")
