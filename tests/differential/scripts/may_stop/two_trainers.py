"""Pre-training and fine-tuning with one Hugging Face Trainer each. The second is killed.

Run: python two_trainers.py
"""

import fault
import torch
import transformers as hf


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.linear(x)[:, 0] - labels).square().mean()}


class Mishap(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if (args.output_dir, state.global_step) == ("finetuned", 6):
            fault.kill()


hf.set_seed(0)
model = Model()
inputs = torch.randn(32, 4)
for name, target in (("pretrained", 1.0), ("finetuned", -1.0)):
    arguments = hf.TrainingArguments(
        name, max_steps=12, save_steps=4, learning_rate=0.05, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"x": x, "labels": target} for x in inputs]
    trainer = hf.Trainer(model, arguments, train_dataset=data, callbacks=[Mishap()])
    trainer.remove_callback(hf.PrinterCallback)  # it prints timings
    trainer.train()
    print(name, model.linear.bias.item())
