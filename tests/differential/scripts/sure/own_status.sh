#!/usr/bin/env bash
# A check fails, the trap cleans up, and the script ends with a status of its own.
# Run: ./own_status.sh
# Error: checksum mismatch
trap 'rm -r staging; echo "cleaned up" | tee -a job.log' EXIT
mkdir staging
echo "checking the data" | tee -a job.log
python -c 'raise SystemExit("checksum mismatch")' || exit 42
echo "not reached"
