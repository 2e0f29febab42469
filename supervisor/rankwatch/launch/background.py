"""A script may end while training that it put in the background goes on, or has yet to begin."""

from __future__ import annotations

import contextlib
import os
import time

from rankwatch.launch.command import is_python
from rankwatch.probe import tree
from rankwatch.probe.commands import SHELLS

_ANYTHING = 2.0
_TO_BECOME_A_RANK = 60.0
_TO_BECOME_A_RANK_WITH_TORCH = 600.0


class Background:
    """Whether what is left below the keeper is worth waiting for. A monitor or a server left running is not."""

    def __init__(self, keeper: int) -> None:
        self._keeper = keeper
        self._quiet_since = _uptime()
        self._trained = False

    def is_busy(self, training: bool) -> bool:
        if training:
            self._quiet_since, self._trained = _uptime(), True
            return True
        quiet = _uptime() - self._quiet_since
        return any(quiet < self._patience(pid) for pid in tree.descendants(self._keeper))

    def _patience(self, pid: int) -> float:
        program, fields = tree.program_of(pid), tree.stat_fields(pid)
        if not fields or not (program in SHELLS or is_python(program)):
            return _ANYTHING
        if program in SHELLS and self._trained:
            return _TO_BECOME_A_RANK  # it may go on to the next command
        age = max(self._quiet_since - int(fields[19]) / os.sysconf("SC_CLK_TCK"), 0.0)
        return max((_TO_BECOME_A_RANK_WITH_TORCH if _has_torch(pid) else _TO_BECOME_A_RANK) - age, _ANYTHING)


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _has_torch(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        return any(b"libtorch" in line for line in maps)
    return False
