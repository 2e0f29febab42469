"""What a signature is: a message that some library prints, and what it means."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum


class Depth(IntEnum):
    """How near a message is to the root of a failure. A nearer one wins, wherever it stands."""

    FAULT = 0  # something went wrong here
    CONSEQUENCE = 1  # a failure of its own, unless a fault elsewhere explains it
    ECHO = 2  # only says that somebody else failed


@dataclass(frozen=True)
class Signature:
    name: str
    cause: str
    phrases: tuple[str, ...]  # a line must hold one of these; lower case
    says: str  # the summary; {who} is the ranks at fault
    sample: str
    pattern: str = ""  # the line must match this too; case is ignored
    within: str = ""  # only in a traceback with this trait (see frames.py)
    fatal: bool = False  # the line alone shows that a process is ending, even outside a traceback
    depth: Depth = Depth.FAULT
    blames: bool = True  # whether the rank that prints it is at fault
    advice: tuple[str, ...] = ()  # replaces the cause's general advice


def matching(text: str, signatures: Sequence[Signature]) -> list[Signature]:
    lower = text.lower()
    found = []
    for signature in signatures:
        for phrase in signature.phrases:
            if phrase in lower:
                if not signature.pattern or re.search(signature.pattern, text, re.IGNORECASE):
                    found.append(signature)
                break
    return found
