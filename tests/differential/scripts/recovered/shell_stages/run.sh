#!/usr/bin/env bash
# Clears its output, trains behind `tee`, then scores the model. The training is killed.
# Run: ./run.sh
set -euo pipefail
rm -rf out && mkdir out
echo "prepared" | tee -a stages.txt
torchrun --nproc-per-node=1 train.py --output-dir out | tee out/train.log
sha256sum out/weights.txt >out/SHA256SUMS
echo "released" | tee -a stages.txt
