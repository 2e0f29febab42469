#!/usr/bin/env bash
# Set up, then run the tests. Arguments go to pytest. These add suites:
#   --slow       long runs, installs and the rarer cases
#   --slurm      a real SLURM cluster (needs root and Debian)
#   --old-torch  torch 1.13 and 2.1 (needs micromamba)
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
# Tests mostly wait for real jobs, so one worker more than there are cores keeps them busy.
workers=$(($(nproc) < 8 ? $(nproc) + 1 : 8))
exec .venv/bin/python -m pytest -n "$workers" --dist worksteal "$@"
