import sys

import fault

for minute in range(6):
    if (sys.argv[1], minute) == ("tuesday", 4):
        fault.throw(RuntimeError("the decoder lost its stream"))
    print(f"{sys.argv[1]} {minute:02}:00 ...")
