"""Hugging Face Trainer on a tiny GPT-2, with `save_total_limit`.

Run: torchrun --nproc-per-node=1 hf_trainer.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (48, 8))]
arguments = TrainingArguments(
    "out", max_steps=12, save_steps=4, save_total_limit=2, use_cpu=True, report_to=[], disable_tqdm=True
)
trainer = Trainer(model, arguments, train_dataset=texts)
trainer.remove_callback(PrinterCallback)  # it prints timings
print(f"loss {trainer.train().training_loss:.5f}")
trainer.save_model("out/final")
