"""The data is not where the script looks for it.

Run: torchrun --nproc-per-node=1 missing_dataset.py
Error: No such file or directory: 'data/train.csv'
"""

import csv

with open("experiments.log", "a") as log:
    log.write("started the baseline\n")
with open("data/train.csv") as file:
    rows = list(csv.DictReader(file))
