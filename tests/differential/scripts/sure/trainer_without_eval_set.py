"""Hugging Face Trainer saves no checkpoint, finishes, and is asked to evaluate with nothing to evaluate on.

Run: python trainer_without_eval_set.py
Error: evaluation requires an eval_dataset
"""

import torch
import transformers as hf


class Progress(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("step", state.global_step)


hf.set_seed(0)
model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 8))]
arguments = hf.TrainingArguments("out", save_strategy="no", use_cpu=True, report_to=[], disable_tqdm=True)
trainer = hf.Trainer(model, arguments, train_dataset=texts, callbacks=[Progress()])
trainer.remove_callback(hf.PrinterCallback)  # it prints timings
trainer.train()
model.save_pretrained("out/model")
print(trainer.evaluate())
