"""A filter: numbers in on a pipe, raw floats out, with no newline at the end.

Run: python filter_stdin.py
Input: seq 30000
"""

import math
import struct
import sys

for line in sys.stdin:
    sys.stdout.buffer.write(struct.pack("<f", math.log(int(line))))
sys.stdout.buffer.write(b"\r\x1b[K\xff done")
