#!/usr/bin/env bash
# Two seeds in the background, beside a monitor that the script ends itself.
# Run: ./run.sh
python -c 'import time; time.sleep(3600)' &
monitor=$!
trap 'kill $monitor' EXIT
for seed in 1 2; do
    python bandit.py $seed >seed$seed.log &
    runs+=($!)
done
wait "${runs[@]}"
tail -qn 1 seed*.log
