"""When supervision itself fails or hangs, let the job run to its end as it would have without us.

All of this runs on the main thread, starts no thread or process that it depends on, and touches no disk of the job's.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, NoReturn

from rankwatch.launch import signals
from rankwatch.launch.command import Command
from rankwatch.probe import leftovers, tree
from rankwatch.probe.link import Channel
from rankwatch.settings import Settings
from rankwatch.text import duration, printable

if TYPE_CHECKING:
    from rankwatch.run import Run
    from rankwatch.stage import Stage

_LEAST_PATIENCE = 30.0
_WHEN_STOPPED = 10.0  # above the longest wait for SLURM's answer
_WHEN_STOPPED_AT_ONCE = 1.5
_LONGEST_GAP = 2.0  # between two looks; more means that this whole process was stopped
_BYTES_OF_WORK = 1 << 20  # a second


class SupervisionError(Exception):
    """A stage's thread has failed or hangs."""


def patience(settings: Settings) -> float:
    """How long our own work may be held up before it is given up."""
    return max(settings.max_disk_wait, _LEAST_PATIENCE)


class Watchdog:
    """Notices a stage whose thread no longer handles events, as when a disk hangs. Copying a checkpoint is no hang."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._silence: dict[str, tuple[int, float]] = {}  # by stage: its count of turns, and for how long that is so
        self._looked_at = time.monotonic()
        self._moved: int | None = None

    def check(self, stages: Collection[Stage]) -> None:
        now = time.monotonic()
        if now - self._looked_at < 1.0:
            return
        passed, self._looked_at = min(now - self._looked_at, _LONGEST_GAP), now
        before, self._silence = self._silence, {}
        silent = [stage for stage in stages if before.get(stage.name, (None,))[0] == stage.turns]
        at_work = bool(silent) and self._moves_data(passed)
        for stage in stages:
            seconds = before[stage.name][1] + passed if stage in silent and not at_work else 0.0
            self._silence[stage.name] = (stage.turns, seconds)
            if seconds > self._limit:
                raise SupervisionError(f"it has been stuck for {duration(seconds)}, perhaps on a disk that hangs")

    @property
    def _limit(self) -> float:
        if self._run.stop_signal is None:
            return patience(self._run.settings)
        return _WHEN_STOPPED_AT_ONCE if self._run.stops_at_once else _WHEN_STOPPED

    def _moves_data(self, seconds: float) -> bool:
        counts = tree.read(os.getpid(), "io").split()[1:4:2]
        before, self._moved = self._moved, sum(map(int, counts)) - 2 * self._run.output.bytes_relayed
        return before is not None and self._moved - before >= _BYTES_OF_WORK * seconds


def run_bare(command: Command, error: Exception) -> NoReturn:
    """Become the command: supervision could not even be set up."""
    with contextlib.suppress(OSError):
        text = f"rankwatch: supervision could not start, so the job runs without it: {error}"
        os.write(2, printable(text).encode() + b"\n")
    signals.reset_for_exec()
    os.execve(command.executable, command.argv, command.env)


def see_out(run: Run, stages: list[Stage]) -> int:
    """Pass on signals and output until the command has ended. Returns its status, as `subprocess` gives it."""
    with contextlib.suppress(Exception):
        run.hub.hang_up()
    for stage in stages:
        stage.abandon(outlives_us=False)
    keeper = Channel(run.keeper.socket, run.keeper.unread)
    holders = {stage.holder.pid for stage in stages}
    if run.stop_signal is not None and not any(stage.stop_signal for stage in stages):
        _pass_on(run, run.stop_signal, run.stop_was_delivered, holders)
    began, status = time.monotonic(), None
    while not run.stops_at_once:
        with contextlib.suppress(OSError):
            select.select([run.signal_pipe], [], [], 0.02)
        for number in run.read_signals():
            is_repeat = number in signals.STOP_SIGNALS and run.stop_signal is not None
            delivered = run.note_signal(number)
            if number in (*signals.STOP_SIGNALS, *signals.USER_SIGNALS) and not is_repeat:
                _pass_on(run, number, delivered, holders)
        run.output.relay_without_threads()
        try:
            status = next((message["status"] for message in keeper.receive(0) if message["kind"] == "ended"), status)
        except EOFError:
            return -signal.SIGKILL
        if run.stop_signal is None:
            if status is not None:
                break
        elif (status is not None and not run.own_processes()) or (
            time.monotonic() > max(run.stop_at, began) + max(stage.grace for stage in stages)
        ):
            break
    if status is None:
        leftovers.kill_job(run.keeper.pid, run.private_folder)
    return 1 if status is None else status


def _pass_on(run: Run, number: int, delivered: bool, holders: set[int]) -> None:
    """A released holder passes on what it is sent, so after Ctrl-C it is its command that may still need it."""
    children_of = tree.child_lister()
    for root in children_of(run.keeper.pid):
        if leftovers.is_detached(root):
            continue
        for pid in signals.polite_targets(root) if number in signals.STOP_SIGNALS else [root]:
            if not (delivered and (pid in holders or signals.is_in_our_group(pid))):
                tree.send(pid, number)
