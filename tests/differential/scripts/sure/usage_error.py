"""argparse refuses the command line, with status 2.

Run: python usage_error.py --epochs ten
Error: invalid int value: 'ten'
"""

import argparse

print("my trainer, version 1.2")
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int)
parser.parse_args()
