"""Reads all of a pipe, and writes its one result at the end.

Run: torchrun --nproc-per-node=1 tokenizes_a_pipe.py
Input: printf 'the cat\nthe dog\na cat\n'
"""

import json
import sys
from collections import Counter

import fault

words = Counter(sys.stdin.read().split())
fault.kill()
with open("vocabulary.json", "w") as file:
    json.dump(words, file)
