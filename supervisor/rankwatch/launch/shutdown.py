"""End an attempt's processes: politely, then firmly, and never in the middle of a save."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Callable

from rankwatch.probe import tree

if TYPE_CHECKING:
    from rankwatch.stage import Stage

SURVIVOR_GRACE = 3.0
_ANSWER_WAIT = 2.0
_QUICK_ANSWER_WAIT = 0.02
_KERNEL_GRACE = 60.0  # a driver can take this long to free a process's GPU memory


def end_ranks(stage: Stage, blocked: Collection[int], victims: Callable[[], Collection[int]]) -> None:
    """After a fault. `blocked` ranks could not act on a polite signal, so they are not waited for.

    Nor is the slow exit of `victims`, the ranks that have raised only because a peer went away.
    """
    attempt = stage.attempt
    # After an abort, what the survivors say about their last collectives may name another culprit.
    _take_pulses(stage, _ANSWER_WAIT if attempt.aborted_ranks else _QUICK_ANSWER_WAIT)
    _let_saves_finish(stage)
    deadline = time.monotonic() + SURVIVOR_GRACE
    while attempt.live_ranks and time.monotonic() < deadline and not stage.stop_now:
        for rank in attempt.live_ranks:
            if (rank.exception is not None or rank.exiting) and rank.rank not in victims():
                continue  # on its way out, and may be flushing logs
            is_stopped = tree.stat_fields(rank.pid)[:1] == [b"T"]
            if (rank.rank in blocked or rank.pulse.get("blocked") or is_stopped) and not stage.saving():
                stage.signal(rank.pid, signal.SIGKILL)
            elif signal.SIGTERM not in rank.signals:
                stage.signal(rank.pid, signal.SIGTERM)
        if not stage.handle_until(lambda: not attempt.live_ranks, 0.1):
            _take_pulses(stage, _QUICK_ANSWER_WAIT)
    _kill_ranks(stage)


def _take_pulses(stage: Stage, timeout: float) -> None:
    stage.handle_until(lambda: True, 0)  # features ask their own questions on "fault", and get answered first
    asked_at = time.monotonic()
    for rank in stage.attempt.live_ranks:
        stage.ask(rank.pid, "pulse")
    stage.holds_launcher = True
    stage.handle_until(lambda: all(rank.pulse.get("at", 0) >= asked_at for rank in stage.attempt.live_ranks), timeout)
    stage.holds_launcher = False


def end_on_request(stage: Stage) -> None:
    """The job has been sent a stop signal; give it `stop_grace` to act on that."""
    attempt = stage.attempt
    deadline = stage.stop_at + stage.settings.stop_grace

    def wait(condition: Callable[[], bool]) -> None:
        stage.handle_until(lambda: condition() or stage.stop_now or stage.holder_gone, deadline - time.monotonic())

    wait(lambda: attempt.status is not None)
    _let_saves_finish(stage)
    for rank in attempt.live_ranks:
        if not rank.signals and rank.pid != attempt.root_pid:  # its launcher has not passed the signal on
            stage.signal(rank.pid, signal.SIGTERM)
            deadline = max(deadline, time.monotonic() + SURVIVOR_GRACE)
    wait(lambda: not attempt.live_ranks and not (stage.name == "0" and stage.run.is_training_inside))
    _kill_ranks(stage)


def _let_saves_finish(stage: Stage) -> None:
    if not stage.handle_until(lambda: not stage.saving(), 2.0):
        stage.say("waiting for a checkpoint save to finish")
        stage.handle_until(lambda: not stage.saving(), math.inf)  # `saving` is bounded by max_save_wait


def _kill_ranks(stage: Stage) -> None:
    _let_saves_finish(stage)
    for rank in stage.attempt.live_ranks:
        stage.signal(rank.pid, signal.SIGKILL)
    stage.handle_until(lambda: not stage.attempt.live_ranks, 1.0)


def kill_everything(stage: Stage) -> list[int]:
    """Return once the attempt's processes have let go of their GPUs and ports, or with those that will not."""
    deadline = time.monotonic() + _KERNEL_GRACE
    # Two looks, since a process that is being re-parented can slip past one.
    while (left := stage.processes() or stage.processes()) and time.monotonic() < deadline:
        for pid in left:
            stage.signal(pid, signal.SIGKILL)
        if stage.handle_until(lambda: stage.stop_now, 0.003):
            break
    return left
