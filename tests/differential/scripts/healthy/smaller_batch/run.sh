#!/usr/bin/env bash
# Tries a large batch, and falls back on a small one.
# Run: bash run.sh
set -e
torchrun --nproc-per-node=1 train.py 4096 || {
    echo "falling back"
    torchrun --nproc-per-node=1 train.py 16
}
