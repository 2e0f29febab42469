"""Preprocessing without torch: a process pool writes npz shards, and a child program their checksums.

Run: python preprocess_pool.py
"""

import multiprocessing
import pickle
import subprocess
from pathlib import Path

import numpy as np


def make_shard(index):
    tokens = np.random.default_rng(index).integers(100, size=256)
    np.savez(f"shards/{index:03}.npz", tokens=tokens)
    return int(tokens.sum())


if __name__ == "__main__":
    Path("shards").mkdir()
    with multiprocessing.Pool(2) as pool:
        sums = pool.map(make_shard, range(6))
    Path("meta.pkl").write_bytes(pickle.dumps({"sums": sums}))
    subprocess.run("sha256sum shards/* > SHA256SUMS", shell=True, check=True)
    print(len(sums), "shards")
