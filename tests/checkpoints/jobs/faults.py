"""Faults for the job scripts here, chosen by the environment so that the scripts' own options stay ordinary."""

import os
import signal
from pathlib import Path


def is_due(name, step):
    """True once, when the variable `name` holds "RANK:STEP". It leaves a file of that name as proof."""
    if os.environ.get(name) != f"{os.environ.get('RANK', 0)}:{step}" or Path(name).exists():
        return False
    Path(name).touch()
    return True


def die_if(name, step):
    if is_due(name, step):
        os.kill(os.getpid(), signal.SIGKILL)


def note_step(step):
    if os.environ.get("RANK", "0") == "0":
        with open("steps.txt", "a") as log:
            log.write(f"{step} ")


def write_weights(model):
    if os.environ.get("RANK", "0") == "0":
        Path("weights.txt").write_text(repr([weights.tolist() for weights in model.parameters()]))
