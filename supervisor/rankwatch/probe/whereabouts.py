"""Once a rank stops making progress, its pulse says where it is. This needs no torch."""

from __future__ import annotations

import _thread
import os
import sys
import time

from . import hooks, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_QUIET_AFTER = 0.5

_last_progress: tuple[object, float] = (None, 0.0)
_main_thread = 0


def install() -> None:
    _note_main_thread()
    os.register_at_fork(after_in_child=_note_main_thread)
    state.pulse_readers.append(_read)


def _note_main_thread() -> None:
    global _main_thread
    _main_thread = _thread.get_ident()


def on_main_thread() -> bool:
    return _thread.get_ident() == _main_thread


def main_frame() -> FrameType | None:
    # Not through `threading`: if the probe's thread imported it first, Python would wait for that thread at exit.
    return sys._current_frames().get(_main_thread)


def quiet_for(pulse: dict[str, Any]) -> float:
    """Seconds since a pulse last showed progress."""
    global _last_progress
    now = time.monotonic()
    progress = {name: count for name, count in pulse["progress"].items() if count}
    if progress != _last_progress[0]:
        _last_progress = (progress, now)
    return now - _last_progress[1]


def _read(pulse: dict[str, Any]) -> None:
    if quiet_for(pulse) < _QUIET_AFTER or on_main_thread():
        return
    from . import stacks

    pulse["quiet"] = {
        "stack": stacks.stack_of(main_frame()),
        "thread": _thread.get_native_id(),
        "cuda": bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False)),
    }
    hooks.attempt(_add_liveness, pulse["quiet"])


def _add_liveness(quiet: dict[str, Any]) -> None:
    from . import liveness  # not every Python has ctypes

    quiet.update(ran=liveness.interpreter_ran(), network=liveness.network_bytes())
