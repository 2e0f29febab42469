"""A script may end while training that it put in the background goes on, or has yet to begin."""

from __future__ import annotations

import time

from rankwatch.launch.command import is_python
from rankwatch.probe import tree
from rankwatch.probe.commands import SHELLS

_TO_LOAD_TORCH = 2.0
_TO_BECOME_A_RANK = 60.0
_TO_BECOME_A_RANK_WITH_TORCH = 600.0
_TO_EXECUTE = 0.2  # from a shell's fork until the program runs


class Background:
    """Whether what a script has left below the keeper may be its training. An upload or a server is not waited for."""

    def __init__(self, keeper: int, has_trained: bool) -> None:
        self._keeper, self._has_trained = keeper, has_trained
        self._quiet_since = time.monotonic()
        self._trainers: set[int] = set()  # shells that have run training since, and may go on to the next command

    def is_busy(self, training: list[int]) -> bool:
        """`training` has the holders of the commands that are known to train."""
        for pid in training:
            self._quiet_since, self._has_trained = time.monotonic(), True
            while (pid := tree.parent_of(pid)) not in (0, 1, self._keeper):
                self._trainers.add(pid)
        return bool(training) or any(map(self._may_train, tree.descendants(self._keeper)))

    def _may_train(self, pid: int) -> bool:
        quiet = time.monotonic() - self._quiet_since
        program, age = tree.program_of(pid), max(tree.age_of(pid), quiet)  # a loop has young children for ever
        if pid in self._trainers:
            return quiet < _TO_BECOME_A_RANK
        if is_python(program) and has_torch(pid):
            return age < (_TO_BECOME_A_RANK if self._has_trained else _TO_BECOME_A_RANK_WITH_TORCH)
        if not self._has_trained and (program in SHELLS or is_python(program)):
            return age < _TO_BECOME_A_RANK
        return age < (_TO_LOAD_TORCH if is_python(program) else _TO_EXECUTE)


def has_torch(pid: int) -> bool:
    return b"libtorch" in tree.read(pid, "maps")
