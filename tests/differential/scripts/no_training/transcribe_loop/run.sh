#!/usr/bin/env bash
# The shell appends each program's output to one file.
# Run: ./run.sh
set -e
for recording in monday tuesday; do
    torchrun --nproc-per-node=1 transcribe.py $recording >>transcript.txt
done
echo "transcribed"
