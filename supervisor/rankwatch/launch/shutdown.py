"""End an attempt's processes: politely, then firmly, and never in the middle of a save."""

from __future__ import annotations

import math
import signal
import time
from typing import TYPE_CHECKING, Callable

from rankwatch.launch import helpers
from rankwatch.launch.clean_up import CleanUp, Patience
from rankwatch.model import Verdict
from rankwatch.probe import tree

if TYPE_CHECKING:
    from rankwatch.stage import Stage

_ANSWER_WAIT = 2.0
_QUICK_ANSWER_WAIT = 0.02
_LAST_WORDS = 3.0
_NO_RANK_YET = 1.0
_KERNEL_GRACE = 60.0  # a driver can take this long to free a process's GPU memory


def end_ranks(stage: Stage, ordered: Verdict | None) -> None:
    """After a fault, or for the reason that a feature has `ordered`."""
    attempt = stage.attempt
    stage.holds_launcher = True  # its SIGTERM would be a second one, or come before the survivors have been heard
    # After an abort, what the survivors say about their last collectives may name another culprit.
    _take_pulses(stage, _ANSWER_WAIT if attempt.aborted_ranks else _QUICK_ANSWER_WAIT)
    parents = _parents_of_ranks(stage)
    clean_up = CleanUp(stage, ordered)
    _drive(stage, clean_up, lambda: not clean_up.has_ranks)
    stage.holds_launcher = False
    _wait_for_parents(stage, parents)


def _take_pulses(stage: Stage, timeout: float) -> None:
    stage.handle_until(lambda: True, 0)  # features ask their own questions on "fault", and get answered first
    asked_at = time.monotonic()
    for rank in stage.attempt.live_ranks:
        stage.ask(rank.pid, "ending")
    stage.handle_until(lambda: all(rank.pulse.get("at", 0) >= asked_at for rank in stage.attempt.live_ranks), timeout)


def _drive(stage: Stage, clean_up: CleanUp, is_over: Callable[[], bool]) -> None:
    began = time.monotonic()
    while not is_over() and not stage.stop_now and not stage.holder_gone:
        _let_saves_finish(stage)
        clean_up.step()
        pause = 0.005 if time.monotonic() - began < 1.0 else 0.05
        stage.handle_until(is_over, pause)
    _let_saves_finish(stage)
    for rank in stage.attempt.live_ranks:
        stage.signal(rank.pid, signal.SIGKILL)
    stage.handle_until(lambda: not stage.attempt.live_ranks, 1.0)


def _parents_of_ranks(stage: Stage) -> set[int]:
    """Those that may have a clean-up of their own: a program that calls `mp.spawn`, or a wrapper below a launcher."""
    attempt = stage.attempt
    others = {stage.holder.pid, *(pid for pid, process in attempt.processes.items() if process.role != "other")}
    parents = {rank.parent for rank in attempt.ranks.values()} - others
    return parents.intersection(stage.processes()) if parents and stage.command.kind != "script" else set()


def _wait_for_parents(stage: Stage, parents: set[int]) -> None:
    patience = {pid: Patience(stage, pid) for pid in parents}
    while patience and not (stage.stop_now or stage.holder_gone or stage.attempt.live_ranks):
        now = time.monotonic()
        if now > stage.end_by or (stage.stop_signal is not None and now > stage.stop_at + stage.grace):
            return
        patience = {pid: left for pid, left in patience.items() if tree.is_running(pid) and not left.is_over(now)}
        stage.handle_until(lambda: False, 0.02)


def end_on_request(stage: Stage) -> None:
    """The job has been sent a stop signal; give it its grace to act on that."""
    attempt, seen_at = stage.attempt, stage.stop_at

    def is_over() -> bool:
        nonlocal seen_at
        now = time.monotonic()
        inner = stage.run.inner_stages if stage.name == "0" else []
        if clean_up.has_ranks or any(other.stop_signal for other in inner):
            seen_at = now
            return False
        if now > max(stage.stop_at + stage.grace, seen_at + _LAST_WORDS if attempt.ranks or inner else 0.0):
            return True
        if attempt.status is not None:  # a shell does not wait for the commands that were signalled with it
            return not any(other.watched for other in inner) and not any(map(tree.is_running, stage.cleaning_up))
        # A launcher can lose a signal while it imports, or be deaf to it at the rendezvous, with nothing to clean up.
        is_idle = stage.command.kind == "launcher" and not attempt.ranks and now > stage.stop_at + _NO_RANK_YET
        return is_idle and len(stage.processes()) < 2

    clean_up = CleanUp(stage)
    _drive(stage, clean_up, is_over)


def _let_saves_finish(stage: Stage) -> None:
    if not stage.handle_until(lambda: not stage.saving(), 2.0):
        stage.say("waiting for a checkpoint save to finish")
        stage.handle_until(lambda: not stage.saving(), math.inf)  # `saving` is bounded by max_save_wait


def kill_everything(stage: Stage) -> list[int]:
    """Return once the attempt's processes have let go of their GPUs and ports, or with those that will not.

    Helpers that are not in the way, such as an upload, are left to finish.
    """
    attempt, folder = stage.attempt, stage.run.private_folder
    stuck = _kill(stage, lambda: helpers.part_of_attempt(stage.processes(), stage.command, attempt, folder))
    left = [pid for pid in stage.processes() if pid not in stuck]
    if not left:
        return stuck
    in_the_way = helpers.in_the_way(left, attempt)
    for pid in in_the_way:
        if pid not in stage.signalled:
            stage.signal(pid, signal.SIGTERM)
    grace = min(stage.grace, stage.end_by - time.monotonic())
    stage.handle_until(lambda: stage.stop_now or not any(map(tree.is_running, in_the_way)), grace)
    stuck += _kill(stage, lambda: list(filter(tree.is_running, in_the_way)))
    stage.left_alone = {*filter(tree.is_running, stage.left_alone), *left}.difference(in_the_way)
    return stuck


def _kill(stage: Stage, find: Callable[[], list[int]]) -> list[int]:
    deadline = time.monotonic() + _KERNEL_GRACE
    killed: set[int] = set()

    def look() -> list[int]:
        # One that is dying no longer shows what it was.
        return list({*find(), *filter(tree.is_running, killed)})

    # Two looks, since a process that is being re-parented can slip past one.
    while (left := look() or look()) and time.monotonic() < deadline:
        for pid in left:
            stage.signal(pid, signal.SIGKILL)
        killed.update(left)
        if stage.handle_until(lambda: stage.stop_now, 0.003):
            break
    return left
