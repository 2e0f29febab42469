#!/bin/sh
# With no pipefail, `tee` hides that the training failed.
# Run: ./run.sh
# Error: the loss is not finite
python train.py | tee train.log
