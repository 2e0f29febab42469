"""Inserts embeddings into SQLite, a batch to a transaction.

Run: python embeddings_sqlite.py
"""

import sqlite3

import fault
import torch

torch.manual_seed(0)
encoder = torch.nn.EmbeddingBag(50, 3)
database = sqlite3.connect("index.db")
database.execute("create table if not exists vectors (document integer, vector text)")
for batch, documents in enumerate(torch.utils.data.DataLoader(torch.randint(50, (32, 6)), batch_size=4)):
    if batch == 5:
        fault.segfault()
    with database, torch.no_grad():
        rows = enumerate(map(str, encoder(documents).tolist()), start=4 * batch)
        database.executemany("insert into vectors values (?, ?)", rows)
