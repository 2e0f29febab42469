"""Report how a process's children end, and which signals it sends them: only a parent can know."""

from __future__ import annotations

import os
import time

from . import hooks, link, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

# How long a launcher waits for leave to signal a rank. The supervisor withholds it during a save or a clean-up.
_LONGEST_HOLD = 3600.0
_ANSWER_WAIT = 10.0

_unanswered = False


def install() -> None:
    hooks.wrap(os, "waitpid", _reporting_waitpid)
    hooks.wrap(os, "kill", _reporting_kill)
    hooks.wrap(os, "killpg", _reporting_kill)


def exit_status(wait_status: int) -> int:
    """As `subprocess` gives it: the exit code, or minus the signal's number."""
    return -os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)


def _reporting_waitpid(waitpid: Callable[[int, int], tuple[int, int]]) -> Callable[[int, int], tuple[int, int]]:
    # Bound now: `Popen.__del__` may call this while the interpreter clears our globals.
    attempt, hide, report = hooks.attempt, hooks.hide_own_frame, _report_exit

    def wrapper(pid: int, options: int) -> tuple[int, int]:
        try:
            child, status = waitpid(pid, options)
        except BaseException as error:
            hide(error)
            raise
        if child:
            attempt(report, child, status)
        return child, status

    return wrapper


def _report_exit(child: int, status: int) -> None:
    if (os.WIFEXITED(status) or os.WIFSIGNALED(status)) and (status or state.role == "launcher"):
        link.emit("child_exit", child=child, status=exit_status(status))


def _reporting_kill(kill: Callable[[int, int], None]) -> Callable[[int, int], None]:
    attempt, hide, announce = hooks.attempt, hooks.hide_own_frame, _announce_signal

    def wrapper(pid: int, signal: int) -> None:
        if signal and attempt(announce, pid, signal):
            return
        try:
            kill(pid, signal)
        except BaseException as error:
            hide(error)
            raise

    return wrapper


def _announce_signal(pid: int, signal: int) -> bool:
    """Returns whether the supervisor has sent the signal in our place: a second would interrupt the handler."""
    global _unanswered
    if abs(pid) in (0, os.getpid()):
        return False
    link.emit("signal_sent", target=abs(pid), signal=int(signal))
    if state.role != "launcher" or link.channel is None or _unanswered:
        return False
    answered, deadline = False, time.monotonic() + _ANSWER_WAIT
    try:
        while time.monotonic() < deadline:
            for message in link.channel.receive(deadline - time.monotonic()):
                answered, deadline = True, time.monotonic() + _LONGEST_HOLD
                if message["kind"] == "leave_given" and message["target"] == abs(pid):
                    return bool(message["sent"])
    except EOFError:
        pass
    _unanswered = not answered
    return False
