"""Hugging Face Trainer. It resumes only when the environment says so, which is how the tests resume it by hand."""

import os

import torch
from faults import die_if, note_step, write_weights
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed


class Faults(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        note_step(state.global_step)
        die_if("DIE_AFTER", state.global_step)


class Interrupted(Trainer):
    def _save_rng_state(self, output_dir):
        die_if("DIE_SAVING", self.state.global_step)
        super()._save_rng_state(output_dir)


set_seed(0)
tokens = torch.randint(0, 32, (64, 8))
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
arguments = TrainingArguments(
    "out",
    max_steps=16,
    save_steps=4,
    save_total_limit=2,
    learning_rate=0.01,
    per_device_train_batch_size=4,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in tokens]
Interrupted(model, arguments, train_dataset=data, callbacks=[Faults()]).train(os.environ.get("BY_HAND"))
write_weights(model)
