"""Pass SLURM's warning to the processes that handle it, and follow what the script does about it."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from rankwatch.launch.command import Command
from rankwatch.probe import tree
from rankwatch.watch.state import AttemptState

_STEPS_TO_LEAVE = 2  # a handler often only sets a flag, which the loop reads after its step
_SECONDS_TO_LEAVE = 5.0


def listeners(command: Command, attempt: AttemptState, number: int) -> list[int]:
    """Whom to send a signal, so that the script's own handlers get it and nothing dies of it."""
    ranks = [rank.pid for rank in attempt.live_ranks if tree.handles(rank.pid, number)]
    root = attempt.root_pid if attempt.status is None else None
    if root is None or command.launcher:
        return ranks
    if command.kind == "tasks":
        # srun passes these on to its tasks on every node. A launcher among them would not, and SIGTERM is fatal.
        reaches_all = os.path.basename(command.argv[0]) == "srun" and not attempt.events("launcher")
        return [root] if ranks and reaches_all and number != signal.SIGTERM else []
    # submitit's handler is set before its process has become a rank; a shell script may have a trap.
    return ranks + [root] * (root not in ranks and tree.handles(root, number))


def send_first_handled(command: Command, attempt: AttemptState, numbers: Sequence[int]) -> int | None:
    for number in numbers:
        if pids := listeners(command, attempt, number):
            for pid in pids:
                tree.send(pid, number)
            return number
    return None


@dataclass
class Notice:
    """The allocation is about to end. Times are monotonic."""

    cause: str  # "time_limit" or "preempted"
    heard_at: float | None = None  # when a handler of the script's got the signal
    saved_at: float | None = None  # the first full checkpoint since
    steps_at_save: int = 0

    def heard(self, now: float) -> None:
        if self.heard_at is None:
            self.heard_at, self.saved_at = now, None

    def saved(self, now: float, steps: int) -> None:
        if self.saved_at is None:
            self.saved_at, self.steps_at_save = now, steps

    def made_script_leave(self, left_at: float, steps: int) -> bool:
        """For a script that has exited with status 0: whether it stopped because of the warning, with work left."""
        if self.heard_at is None:
            return False
        if self.saved_at is not None:
            return steps - self.steps_at_save <= _STEPS_TO_LEAVE
        return left_at - self.heard_at <= _SECONDS_TO_LEAVE
