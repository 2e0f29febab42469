#!/usr/bin/env bash
# Stages joined by files and pipes: prepare, train, summarise, pack.
# Run: ./run.sh
set -euo pipefail
rm -rf work && mkdir work
seq 40 | awk '{ print $1 / 40, 3 * $1 / 40 + 1 }' >work/points.txt
torchrun --nproc-per-node=1 fit.py work/points.txt work/line.pt | tee work/fit.log | tail -n 2
grep -c loss work/fit.log
gzip -n work/points.txt
echo "all stages done"
