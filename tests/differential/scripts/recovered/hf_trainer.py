"""Hugging Face Trainer with a plain `train()`, killed between two checkpoints.

Run: torchrun --nproc-per-node=1 hf_trainer.py
"""

import fault
import torch
import transformers as hf


class Mishap(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 10:
            fault.kill()


hf.set_seed(0)
config = hf.BertConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
reviews = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(32, (48, 6))]
trainer = hf.Trainer(
    hf.BertForSequenceClassification(config),
    hf.TrainingArguments(
        "out", max_steps=16, save_steps=4, save_total_limit=1, use_cpu=True, report_to=[], disable_tqdm=True
    ),
    train_dataset=reviews,
    callbacks=[Mishap()],
)
trainer.remove_callback(hf.PrinterCallback)  # it prints timings
trainer.train()
trainer.model.save_pretrained("classifier")
print("steps:", trainer.state.global_step)
